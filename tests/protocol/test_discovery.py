import json
import os

import pytest

from turnkeeper.config.load import load_config
from turnkeeper.protocol.discovery import Address, Credential, find_credential, find_gateway

URL = "ws://127.0.0.1:1"


def config_with(state, files, **variables):
    (state / "turnkeeper").mkdir()
    for name, text in files.items():
        (state / "turnkeeper" / name).write_text(text)
    return load_config(state, environ=variables)


def test_a_token_saved_by_an_editor_reads_like_a_clean_one(tmp_path):
    announcement = json.dumps({"pid": os.getpid(), "url": URL})
    config = config_with(tmp_path, {"gateway.json": announcement, "gateway.token": "\ufeffs3\r\n"})
    assert find_gateway(config) == Address(URL, Credential("token", "s3"))
    assert "s3" not in repr(find_gateway(config))


@pytest.mark.parametrize("text", ["", "{", json.dumps({"pid": 2**40, "url": URL})])
def test_a_stale_or_damaged_announcement_is_no_gateway(tmp_path, text):
    assert find_gateway(config_with(tmp_path, {"gateway.json": text})) is None


@pytest.mark.parametrize("kind", ["token", "password"])
def test_a_configured_secret_beats_the_generated_one(tmp_path, kind):
    variable = {f"OPENCLAW_GATEWAY_{kind.upper()}": "mine"}
    config = config_with(tmp_path, {"gateway.token": "generated"}, **variable)
    assert find_credential(config) == Credential(kind, "mine")
