"""Reads reports and events back, as the history of a job, and draws it.

lines ─► extracting ─► reader ─► launchers ─► runs ─► account ─► page/
"""
