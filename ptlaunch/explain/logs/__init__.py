"""Finds the cause of a failure in saved logs.

`files` makes lines of bytes, and `lines` takes their wrappers off. A `Log` hands each line to the parsers (`errors`,
`endings`, `verdicts`, `watchdog`, `signs`), which keep a bounded number of records. `runs` chooses the last run's,
and `rules` names the cause. If none does, `doubts` weighs the log's `complaints`.
"""

from ptlaunch.explain.logs.reader import Reader

__all__ = ["Reader"]
