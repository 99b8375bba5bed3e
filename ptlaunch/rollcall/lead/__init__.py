"""The lead, which decides for the job, and the helpers that only it uses."""
