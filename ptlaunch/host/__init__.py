"""Reads this node: GPUs, cgroups, interfaces, processes."""
