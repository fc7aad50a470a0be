"""A server on the Python SDK: `mcp_server.py stdio`, or a transport and a port on loopback."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("shop", log_level="ERROR")


@server.tool(name="get-sum")
def get_sum(a: float, b: float) -> str:
    """Add two numbers."""
    return f"The sum is {a + b:g}."


@server.tool(name="trigger-long-running-operation")
async def slow(duration: float, steps: int, context: Context) -> str:
    if record := os.environ.get("CALLS_FILE"):
        with Path(record).open("a") as file:  # noqa: ASYNC230
            file.write("began\n")
    for step in range(steps):
        await anyio.sleep(duration / steps)
        await context.report_progress(step + 1, steps)
    return "The operation completed."


@server.tool(name="orders.grow")
async def grow(context: Context) -> str:
    server.add_tool(lambda: "New.", name="grown")
    await context.notify_tools_changed()
    return "Grown."


if (transport := sys.argv[1]) == "stdio":
    server.run()
else:
    server.run(transport, host="127.0.0.1", port=int(sys.argv[2]))
