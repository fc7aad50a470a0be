"""`turnkeeper backup` and `turnkeeper restore`."""
