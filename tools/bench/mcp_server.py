"""An MCP server on standard input and output, with `look_up` and as many tools as is asked."""

import sys

from mcp.server.mcpserver import MCPServer

from tools.bench.shop import find_order, look_up

if __name__ == "__main__":
    server = MCPServer("shop", log_level="ERROR")
    server.tool()(look_up)
    for number in range(1, int(sys.argv[1])):
        server.tool(name=f"find_order_{number}")(find_order)
    server.run()
