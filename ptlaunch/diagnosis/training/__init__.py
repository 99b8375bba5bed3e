"""Whether a job gets anywhere: its steps, where its time goes, failures that repeat, and weights that are ruined."""
