"""A client that outlives its gateway's restarts.

It sends each line that you type, and prints each message of the session once, whoever wrote it.

    OPENCLAW_GATEWAY_TOKEN=... python reconnecting_client.py ws://127.0.0.1:18789
"""

import os
import sys
import threading
from contextlib import suppress

import turnkeeper

SESSION = "main"


def send_lines(client: turnkeeper.blocking.Client) -> None:
    for line in filter(None, map(str.strip, sys.stdin)):
        client.send(SESSION, line)  # Sent again on each new connection, and run once.


def main(url: str) -> None:
    with (
        turnkeeper.connect(url, token=os.environ["OPENCLAW_GATEWAY_TOKEN"]) as client,
        client.follow(SESSION, after="") as messages,  # Or after the last `id` that you kept.
    ):
        threading.Thread(target=send_lines, args=[client], daemon=True).start()
        for message in messages:
            print(f"{message.role}: {message.text}", flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(sys.argv[1])
