import pytest

from tests.cli.shell import Shell
from tests.mock_provider import MockProvider


@pytest.fixture
def provider():
    with MockProvider() as provider:
        yield provider


@pytest.fixture
def shell(tmp_path, provider):
    """The command, on a state directory whose model is `provider`."""
    return Shell(tmp_path / "state", provider)


@pytest.fixture(params=["alone", "with a gateway"])
def either(request, shell):
    """`shell`, once with no gateway and once with one."""
    if request.param == "alone":
        yield shell
    else:
        with shell.gateway():
            yield shell
