"""The programs that Turnkeeper's gateway runs for the scripts that call a tool."""

import turnkeeper
from tools.bench.shop import INSTRUCTIONS, TEN_TOOLS, look_up

one_tool = turnkeeper.App(tools=[look_up])
one_tool_on_trio = turnkeeper.App(tools=[look_up], loop="trio")
shop = turnkeeper.App(tools=TEN_TOOLS, instructions=INSTRUCTIONS)
