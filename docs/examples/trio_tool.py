"""A trio program with a tool.

python trio_tool.py "Where is order 1042?"
"""

import sys

import trio

import turnkeeper

ORDERS = {"1042": "shipped on Monday", "1043": "waiting for payment"}


@turnkeeper.tool
async def find_order(number: str) -> str:
    """Look up an order by its number."""
    return ORDERS.get(number, "There is no such order.")


async def main(question: str) -> None:
    instructions = "You answer questions about a shop's orders."
    async with turnkeeper.open_runtime(tools=[find_order], instructions=instructions) as runtime:
        run = await runtime.session("shop").send(question)
        async for piece in run.stream():
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
