"""Pure: settings, the platform's claims and host facts to a plan and torchrun's command line."""
