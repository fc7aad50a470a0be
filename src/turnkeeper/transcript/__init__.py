"""Entries, the tree that they form, and what a model sees of them. No I/O."""
