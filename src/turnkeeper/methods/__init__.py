"""The handlers. `table.py` says which method each one answers, and in what scope."""
