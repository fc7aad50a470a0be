"""Keeping each store within its limits."""
