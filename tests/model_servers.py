"""Real model servers for `real_model` tests. `tools/model-servers.sh` installs them.

    with llama_server(window=1024) as origin:  # "http://127.0.0.1:PORT"; the model is `smol`
        ...
    with llama_server(2048, GRANITE) as origin:  # Slower, but it calls tools.
        ...

Where Linux allows it, a server runs in a network namespace that has only loopback, and this
file, run as a program beside it, relays the connections of a socket that was opened outside.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

MODEL = "smol"
GRANITE = "granite"
_START_SECONDS = 60
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@contextmanager
def llama_server(window, model=MODEL):
    """Serves Chat Completions and Responses under /v1, and Anthropic's Messages."""
    folder, port = _folder(), _free_port()
    command = [folder / "ll/bin/llama-server", "-m", folder / f"{model}.gguf", "-a", model]
    command += ["--threads", 1]  # On busy cores, two threads are many times slower than one.
    command += ["--host", "127.0.0.1", "--port", port, "-c", window, "-np", 1, "--temp", 0]
    with _serving([*command, "--offline", "--no-ui"], {}, port, "/health") as origin:
        yield origin


@contextmanager
def ollama(window):
    folder, port = _folder(), _free_port()
    environ = {
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(folder / "ollama-models"),
        "OLLAMA_CONTEXT_LENGTH": str(window),
    }
    with _serving([folder / "ol/bin/ollama", "serve"], environ, port, "/api/version") as origin:
        yield origin


def _folder():
    if not (folder := os.environ.get("TURNKEEPER_TEST_SERVERS")):
        pytest.skip("needs TURNKEEPER_TEST_SERVERS, a folder made by tools/model-servers.sh")
    return Path(folder).resolve()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _can_isolate():
    with suppress(FileNotFoundError):
        return subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0
    return False


@contextmanager
def _serving(command, environ, port, health_path):
    with (
        tempfile.TemporaryDirectory() as home,
        Path(home, "log").open("wb") as log,
        socket.create_server(("127.0.0.1", 0)) as front,
    ):
        origin = f"http://127.0.0.1:{port}"
        if _can_isolate():
            command = [*_ISOLATED, sys.executable, "-P", __file__, front.fileno(), port, *command]
            origin = f"http://127.0.0.1:{front.getsockname()[1]}"
        process = subprocess.Popen(
            list(map(str, command)),
            env={"PATH": os.environ["PATH"], "HOME": home, **environ},
            stdout=log,
            stderr=log,
            pass_fds=[front.fileno()],
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(origin + health_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"The server did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.1)
            yield origin
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2).close()
    except OSError as error:
        getattr(error, "close", lambda: None)()
        return False
    return True


def _relay(front, port):
    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65_536):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    while True:
        client, _ = front.accept()
        try:
            server = socket.create_connection(("127.0.0.1", port))
        except OSError:
            client.close()
            continue
        for ends in (client, server), (server, client):
            threading.Thread(target=copy, args=ends, daemon=True).start()


if __name__ == "__main__":
    front = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_relay, args=(front, int(sys.argv[2])), daemon=True).start()
    sys.exit(subprocess.call(sys.argv[3:]))
