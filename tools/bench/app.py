"""The program that Turnkeeper runs for the scripts that call a tool."""

import turnkeeper
from tools.bench.script import look_up

app = turnkeeper.App(tools=[look_up])
