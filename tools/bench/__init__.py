"""Turnkeeper beside its peers, on one mock model. `python -m tools.bench --help` says how."""
