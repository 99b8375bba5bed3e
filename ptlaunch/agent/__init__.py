"""The loop: form the job, run it, judge it, then restart or stop."""
