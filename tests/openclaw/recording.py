"""`turnkeeper ARGS`, noting each request of an admitted client, and any refusal, in `$REQUESTS`."""

import json
import os

from turnkeeper.cli import main
from turnkeeper.gateway.requests import Requests

respond, refuse = Requests._respond, Requests._refuse


def note(request, **more):
    params = json.loads(bytes(request.params) or "{}")
    with open(os.environ["REQUESTS"], "a") as notes:
        print(json.dumps({"method": request.method, "params": params, **more}), file=notes)


def respond_and_note(self, request, payload):
    respond(self, request, payload)
    if not (isinstance(payload, dict) and payload.get("status") == "accepted"):
        note(request)


def refuse_and_note(self, call, request, error):
    refuse(self, call, request, error)
    note(request, refused=str(error))


if __name__ == "__main__":
    Requests._respond, Requests._refuse = respond_and_note, refuse_and_note
    main(prog_name="turnkeeper")
