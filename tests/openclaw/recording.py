"""`turnkeeper ARGS`, noting each request of an admitted client, and any refusal, in `$REQUESTS`."""

import json
import os

from turnkeeper.cli import main
from turnkeeper.gateway.dispatch import Dispatcher

handle = Dispatcher._handle


async def handle_and_note(self, call, request):
    note = {"method": request.method, "params": json.loads(bytes(request.params) or "{}")}
    try:
        return await handle(self, call, request)
    except Exception as error:
        note["refused"] = str(error)
        raise
    finally:
        with open(os.environ["REQUESTS"], "a") as notes:  # noqa: ASYNC230
            print(json.dumps(note), file=notes)


if __name__ == "__main__":
    Dispatcher._handle = handle_and_note
    main(prog_name="turnkeeper")
