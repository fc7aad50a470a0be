import webbrowser


def test_the_link_has_the_secret_in_its_fragment_and_opens_only_when_asked(shell, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    shell.configure(gateway={"auth": {"password": "a&b #c"}})
    with shell.gateway() as url:
        link = f"{url.replace('ws', 'http')}/#token=a%26b+%23c"
        assert (shell("console").stdout, opened) == (f"{link}\n", [])
        result = shell("console", "--open", "--session", "x:1")
    assert opened == [f"{link}&session=x%3A1"]
    assert "No browser" in result.stderr


def test_it_says_why_there_is_no_console(shell):
    assert "turnkeeper gateway" in shell("console", code=75).stderr
    shell.configure(gateway={"controlUi": {"enabled": False}})
    assert "controlUi.enabled" in shell("console", code=78).stderr
