"""Replacing the older part of a context with a summary."""
