"""Ranks that the command started itself, as a torchrun inside a script does."""
