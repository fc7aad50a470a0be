import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed():
    if not (folder := os.environ.get("TURNKEEPER_TEST_OPENCLAW")):
        pytest.skip("needs TURNKEEPER_TEST_OPENCLAW, a folder that tools/openclaw.sh has filled")
    return Path(folder).resolve()
