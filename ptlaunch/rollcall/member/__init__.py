"""The member, which follows the lead on every node, and the helpers that only it uses."""
