"""A WebSocket client for the gateway."""
