"""Asks the probes what the ranks are doing: samples, profiles and stacks."""
