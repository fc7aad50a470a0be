"""The actors, and the public API over them."""
