from turnkeeper import __version__


def test_status_of_a_directory_that_does_not_exist_makes_none(shell, tmp_path):
    assert "not running" in shell("status", "--state-dir", tmp_path / "none").stdout
    assert not (tmp_path / "none").exists()


def test_status_shows_the_gateway_and_the_last_sessions(shell):
    with shell.gateway() as url:
        shell("chat", "-m", "hi")
        status, text = shell.json("status"), shell("status").stdout
    assert status["gateway"]["reachable"]
    assert status["sessions"]["count"] == 1
    assert f"{url}, version {__version__}" in text
    assert "agent:main:main" in text


def test_a_gateway_that_refuses_us_is_a_failure(shell, monkeypatch):
    with shell.gateway():
        monkeypatch.setenv("OPENCLAW_GATEWAY_TOKEN", "not-the-one")
        assert "Cannot connect" in shell.json("status", code=1)["gateway"]["error"]
