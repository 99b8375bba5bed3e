"""Reads a job that is over, from its logs or from its report and events. Only `cli/` imports this."""
