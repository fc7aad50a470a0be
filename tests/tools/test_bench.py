import json
import sqlite3
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import trio

from tools.bench import slow_disk
from tools.bench.load import converse, percentile_ms
from tools.bench.realistic import EARLIER_TURNS, EARLIER_WORDS
from tools.bench.report import Results, markdown
from tools.bench.script import Script, WrongAnswerError
from tools.bench.shop import TEN_TOOLS


def needs(name):
    return pytest.importorskip(name, reason="needs the bench dependency group")


@pytest.fixture
def model():
    needs("uvloop")
    from tools.bench import model

    return model


@pytest.fixture
def results():
    titles = {"turnkeeper": "Turnkeeper", "openclaw-7": "Old", "agents-sdk": "SDK"}
    results = Results("bench", "a machine", titles)
    for target, rates in {
        "turnkeeper": [900, 400, 600],
        "openclaw-7": [6],
        "agents-sdk": [100],
    }.items():
        for rate in rates:
            results.add(target, "Durable turns", "/s", rate)
            results.add(target, "One turn, p50", "ms", 1200 / rate)
    results.add("turnkeeper", "Ours alone", "ms", 7)
    return results


def deltas(model, *messages, **more):
    body = json.dumps({"model": "chat", "messages": messages, **more}).encode()
    lines = b"".join(model.answer(body)[0]).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return [choice["delta"] for event in events for choice in event["choices"]]


def user(script):
    return {"role": "user", "content": script.message}


def test_messages_vary_in_length_and_script_and_carry_their_own_script():
    scripts = [Script(f"a.{n}", earlier=n, calls_tool=n % 2 == 0) for n in range(100)]
    assert [Script.find(f"[Mon] {each.message}") for each in scripts] == scripts
    assert len({len(each.message) for each in scripts}) > 50
    assert {"注文", "привет", "🙂"} <= {word for each in scripts for word in each.reply.split()}


def test_the_mock_streams_the_reply_that_the_driver_expects(model):
    script = Script("a", chunks=12)
    pieces = [delta["content"] for delta in deltas(model, user(script)) if delta]
    assert (len(pieces), "".join(pieces)) == (12, script.reply)


def test_the_mock_refuses_a_request_that_lacks_earlier_turns(model):
    with pytest.raises(ValueError, match="1 earlier turns"):
        deltas(model, user(Script("a", earlier=1)))


def test_the_mock_calls_a_tool_once_and_ignores_scripts_in_its_result(model):
    asked = user(Script("a", calls_tool=True))
    tools = [{"function": {"name": "find", "parameters": {}}}]
    assert deltas(model, asked, tools=tools)[0]["tool_calls"][0]["function"]["name"] == "find"
    result = {"role": "tool", "content": Script("older").message}
    assert deltas(model, asked, result, tools=tools)[0]["content"] == "a"


def test_the_mock_refuses_a_realistic_turn_that_has_less_than_it_should(model):
    past = [user(Script(f"past.{n}", extra_words=EARLIER_WORDS)) for n in range(EARLIER_TURNS)]
    asked = user(Script("a", calls_tool=True, is_realistic=True))
    tools = [{"function": {"name": tool.__name__, "parameters": {}}} for tool in TEN_TOOLS[::-1]]
    (call,) = deltas(model, *past, asked, tools=tools)[0]["tool_calls"]
    assert call["function"]["name"] == "look_up"
    with pytest.raises(ValueError, match="8,000 tokens"):
        deltas(model, *past[4:], asked, tools=tools)
    with pytest.raises(ValueError, match="ten tools"):
        deltas(model, *past, asked, tools=tools[1:])
    with pytest.raises(ValueError, match="the tool's result"):
        deltas(model, *past, asked, {"role": "tool", "content": "It failed."}, tools=tools)


def test_a_realistic_reply_must_be_right_and_streamed():
    script = Script("a", is_realistic=True)
    script.check([script.reply[:3], script.reply[3:]])
    for pieces in ([script.reply], [script.reply, ""], [script.reply[:3], script.reply[4:]]):
        with pytest.raises(WrongAnswerError):
            script.check(pieces)


def test_a_wrong_reply_ends_the_load():
    async def turn(session, script):
        raise WrongAnswerError

    with pytest.RaisesGroup(WrongAnswerError):
        trio.run(converse, turn, "a", 0)


def test_a_percentile_is_a_time_that_was_seen():
    assert [percentile_ms(range(200, 0, -1), p) for p in (50, 99, 100)] == [1e5, 1.98e5, 2e5]


def test_the_slow_disk_delays_syncs_and_commits_but_not_reads(monkeypatch, tmp_path):
    delays = []
    monkeypatch.setattr(slow_disk.time, "sleep", delays.append)
    slow_disk.SlowDisk().write_new(str(tmp_path / "file"), [b"data"])
    database = sqlite3.connect(":memory:", factory=slow_disk.SlowDatabase)
    database.execute("CREATE TABLE t (n)")
    with database:
        database.execute("INSERT INTO t VALUES (1)")
    with database:
        assert database.execute("SELECT n FROM t").fetchall() == [(1,)]
    database.close()
    assert delays == [0.005, 0.005]


def test_the_table_has_medians_ranges_ratios_and_failures(results):
    results.failures.append("store on openclaw-7")
    lines = markdown(results).splitlines()
    assert "| Turnkeeper | 600 (400 to 900) | 2 (1.33 to 3) |" in lines
    assert "| SDK | 100 | 12 |" in lines
    assert "| Turnkeeper against the best library | 6× | 6× |" in lines
    assert "| Durable turns | /s | 600 (400 to 900) | 6 | 100× |" in lines
    assert "| One turn, p50 | ms | 2 (1.33 to 3) | 200 | 100× |" in lines
    assert "| Ours alone | ms | 7 |" in lines
    assert "- **Failed:** store on openclaw-7" in lines


def test_the_chart_shows_only_what_a_peer_has_too(results, tmp_path):
    needs("matplotlib")
    from tools.bench.chart import draw

    draw(results, tmp_path / "chart.svg")
    texts = {
        text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    }
    assert {"Durable turns", "600/s", "200 ms", "SDK"} <= texts
    assert "Ours alone" not in texts


def test_the_command_measures_a_real_gateway(tmp_path):
    needs("uvloop")
    probe = "unshare --net --map-root-user true && PATH=$PATH:/usr/sbin:/sbin command -v ip"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("needs Linux network namespaces")
    command = [sys.executable, "-m", "tools.bench", "--quick", "-w", "tls"]
    places = ["--out", tmp_path, "--scratch", tmp_path]
    done = subprocess.run([*command, *places], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    figures = json.loads((tmp_path / "results.json").read_bytes())["figures"]
    assert [figure["unit"] for figure in figures] == ["ms", "/s"]
    assert all(figure["values"]["turnkeeper"][0] > 0 for figure in figures)
