"""Finds and diagnoses jobs that ptlaunch did not start."""
