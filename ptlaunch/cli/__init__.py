"""The commands. The only layer that reads the launcher's environment or exits."""
