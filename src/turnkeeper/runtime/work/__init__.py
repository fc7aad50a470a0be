"""The child tasks of an actor: the turn and the compactor."""
