"""The WebSocket transport: frames in and out of the method table."""
