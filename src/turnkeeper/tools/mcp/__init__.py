"""The tools of MCP servers. Only `connection` imports the SDK, and only on first use."""
