"""Heavy jobs, each with a check that it was really done."""

from tools.bench.client import Client, key_of
from tools.bench.script import expect
from tools.bench.state import Past


async def compact(client: Client, past: Past) -> None:
    answer = await client.call("sessions.compact", key=key_of(past.session))
    expect(f"Compacted ({answer.get('reason')})", answer["compacted"], True)


async def search(client: Client, past: Past) -> None:
    """The first search of a session builds its index."""
    name = f"old.{past.messages // 4}"
    answer = await client.call("sessions.search", key=key_of(past.session), query=name)
    expect(f"{name} is found", any(name in hit["text"] for hit in answer["results"]), True)


async def fork(client: Client, past: Past) -> None:
    await client.call(
        "sessions.create", key=key_of("fork"), parentSessionKey=key_of(past.session), fork=True
    )
    expect("The fork's end", await client.history("fork", 1), [past.text(past.messages - 1)])


async def clean_up(client: Client, expired: int) -> None:
    report = await client.call("sessions.cleanup", enforce=True)
    expect("The rows pruned", report["pruned"], expired)
