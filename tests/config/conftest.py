import json

import pytest

from turnkeeper.config.load import load_config
from turnkeeper.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    """Loads `openclaw` and `turnkeeper`, each text or a dict, as the two files of `tmp_path`."""

    def load(openclaw=None, turnkeeper=None, overrides=None, **variables):
        for name, content in (("openclaw.json", openclaw), ("turnkeeper.json", turnkeeper)):
            if content is not None:
                text = content if isinstance(content, str) else json.dumps(content)
                (tmp_path / name).write_bytes(text.encode())
        return load_config(tmp_path, overrides, environ={"HOME": "/home/user", **variables})

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message of the error that loading raises, without the folder's name."""

    def refusal(*files, **variables):
        with pytest.raises(ConfigError) as caught:
            load(*files, **variables)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
