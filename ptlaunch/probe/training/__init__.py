"""Follows the training itself through torch's public hooks. All of this runs in the script's own threads."""
