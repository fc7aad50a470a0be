"""The protocol's events: what they say, and which callers get them."""
