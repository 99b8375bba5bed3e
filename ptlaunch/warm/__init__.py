"""The template process, from which torchrun is forked, and with --warm the workers; and --preload."""
