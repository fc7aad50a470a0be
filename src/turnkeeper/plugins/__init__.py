"""Users' own code around a turn: summarisers and hooks."""
