"""The gateway's frames and methods, as they are on the wire."""
