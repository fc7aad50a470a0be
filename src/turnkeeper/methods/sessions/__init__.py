"""The handlers of `sessions.*`."""
