"""Reads reports and events back, as the history of a job, and draws it.

lines ─► sifting ─► reader ─► launchers ─► runs ─► account ─► page/
"""
