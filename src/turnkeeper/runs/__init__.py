"""A run's life and the rules of a session's queue. No I/O."""
