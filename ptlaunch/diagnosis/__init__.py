"""Pure: evidence to findings, and the catalogue of findings."""
