"""The turnkeeper command."""
