"""What one session's actor owns, and the requests that change it."""
