"""The Model seam, the providers behind it, and retries across them."""
