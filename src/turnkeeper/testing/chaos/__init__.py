"""Chaos runs: the real runtime under faults, and a checker of the eight promises."""
