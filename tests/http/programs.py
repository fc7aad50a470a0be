"""Real processes for the real clients: a gateway, Node, and a proxy that cuts connections."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tests.examples.waiting import is_listening, until

HERE = Path(__file__).parent
SECONDS = 60


def installed():
    """The folder that tools/web-clients.sh filled, and an environment with its Node on PATH."""
    folder = os.environ.get("TURNKEEPER_TEST_WEB_CLIENTS")
    assert folder, "Set TURNKEEPER_TEST_WEB_CLIENTS; see tools/web-clients.sh."
    return Path(folder, "web"), os.environ | {"PATH": f"{folder}/node/bin:{os.environ['PATH']}"}


class Server:
    """A Python program that listens on `port`, which its arguments name as `{port}`."""

    def __init__(self, *arguments, cwd=None):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.origin, self._cwd = f"http://127.0.0.1:{self.port}", cwd
        self._command = [sys.executable, "-B", *(str(a).format(port=self.port) for a in arguments)]

    def __enter__(self):
        self._process = subprocess.Popen(self._command, cwd=self._cwd)
        until(lambda: is_listening(self.port))
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def kill_and_restart(self):
        self.__exit__()
        self.__enter__()


class Node:
    """Call it with JavaScript. What one call puts on `globalThis` is there for the next."""

    def __init__(self, folder):
        web, environment = installed()
        (folder / "node_modules").symlink_to(web / "node_modules")
        driver = shutil.copy(HERE / "driver.mjs", folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(["node", driver], env=environment, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def __call__(self, code):
        print(json.dumps(code), file=self._process.stdin, flush=True)
        assert select.select([self._process.stdout], [], [], SECONDS)[0], f"No answer to {code}"
        answer = json.loads(self._process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer.get("value")


class Proxy:
    """Passes connections on. It cuts the next response that holds `cut_at`, before sending that."""

    def __init__(self, port):
        self._port, self.cut_at = port, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._pass_on, args=(client,), daemon=True).start()

    def _pass_on(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if source is server and self.cut_at and self.cut_at in data:
                    self.cut_at = None
                    return
                (client if source is server else server).sendall(data)
