"""The listener: one port, for WebSockets and for HTTP."""
