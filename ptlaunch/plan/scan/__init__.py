"""Reads a command, and the scripts that it names, for what they contain as code. It runs nothing."""
