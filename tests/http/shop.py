"""A gateway with tools, in a process that tests kill: `python shop.py PORT`."""

import sys

import trio

import turnkeeper


@turnkeeper.tool
async def find_order(context: turnkeeper.ToolContext, number: str) -> str:
    """Look up an order."""
    context.progress("Asking the warehouse")
    await trio.sleep(0.2)
    return f"Order {number} has shipped."


@turnkeeper.tool(approval="user")
def cancel_order(number: str) -> str:
    """Cancel an order."""
    return f"Order {number} is cancelled."


async def main():
    async with (
        turnkeeper.open_runtime(tools=[find_order, cancel_order]) as runtime,
        turnkeeper.open_gateway(runtime, port=int(sys.argv[1])),
    ):
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main)
