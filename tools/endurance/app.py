"""The program that the gateway serves: one tool, for the scripts that call one."""

import turnkeeper


def look_up(query: str) -> str:
    """Look a word up."""
    return f"Nothing is known of {query}."


app = turnkeeper.App(tools=[look_up])
