"""The supervisor, and the loop of each session's actor."""
