import shutil

import pytest
import trio

from tests.compaction.conversations import (
    WITH_HEADINGS,
    FakeModel,
    chat,
    job_for,
    never,
    prose,
    user,
)
from turnkeeper.compaction.compact import compact
from turnkeeper.errors import CompactionError, ConfigError
from turnkeeper.plugins.installed import installed_plugins
from turnkeeper.plugins.registry import CancelCompaction, Plugins, load_plugins


def with_provider(provider, model, **fields):
    plugins = load_plugins([lambda api: api.register_compaction_provider("mine", provider)])
    messages = [user("Order ZX-4471-Q."), *chat(32)]
    return job_for(messages, model, plugins=plugins, config={"provider": "mine"}, **fields)


def with_hooks(model, **hooks):
    plugins = Plugins()
    for name, function in hooks.items():
        plugins.on(name, function)
    return job_for(chat(32), model, plugins=plugins)


def answering(answer):
    async def function(request):
        return answer

    return function


async def fails(request):
    raise RuntimeError("bug")


async def test_a_provider_writes_the_summary_and_safeguard_adds_to_it():
    requests, model = [], FakeModel()

    def provider(request):
        requests.append(request)
        return "By the provider."

    summary = await compact(with_provider(provider, model, focus="the API"))

    assert summary.text.startswith("By the provider.")
    assert "ZX-4471-Q" in summary.text
    assert "- User: question" in summary.text
    assert not model.requests
    [request] = requests
    assert request.messages[0].text == "Order ZX-4471-Q."
    assert "the API" in request.instructions
    assert request.identifier_policy == "strict"


@pytest.mark.parametrize("provider", [fails, never, *map(answering, [None, " ", 7, prose(9000)])])
async def test_a_provider_without_a_usable_summary_gives_way_to_the_built_in(
    provider, autojump_clock
):
    summary = await compact(with_provider(provider, FakeModel(WITH_HEADINGS)))
    assert summary.text.startswith(WITH_HEADINGS)


async def test_a_provider_that_nobody_registered_is_named_in_the_log(caplog):
    await compact(job_for(chat(32), FakeModel(WITH_HEADINGS), config={"provider": "absent"}))
    assert "'absent'" in caplog.text


async def test_a_callers_deadline_is_not_a_failure_of_the_provider(autojump_clock):
    model = FakeModel(WITH_HEADINGS)
    with pytest.raises(trio.TooSlowError), trio.fail_after(1):
        await compact(with_provider(never, model))
    assert not model.requests


async def test_a_hook_can_cancel():
    model, seen = FakeModel(), []
    job = with_hooks(
        model,
        session_before_compact=lambda request: CancelCompaction("audit in progress"),
        before_compaction=seen.append,
    )
    with pytest.raises(CompactionError, match="audit in progress"):
        await compact(job)
    assert not model.requests
    assert not seen


async def test_a_hook_can_supply_the_summary():
    summary = await compact(with_hooks(FakeModel(), session_before_compact=answering("Mine.")))
    assert (summary.text, summary.from_hook) == ("Mine.", True)


async def test_observers_are_told_before_and_after():
    seen = []
    job = with_hooks(FakeModel(), before_compaction=seen.append, after_compaction=seen.append)
    summary = await compact(job)
    await job.plugins.after_compaction(summary.as_result(job))
    before, done = seen
    assert (before.session_key, before.reason) == ("agent:main:main", "threshold")
    assert (done.summary, done.tokens_after) == (summary.text, summary.tokens_after)


@pytest.mark.parametrize("hook", [fails, never])
async def test_broken_hooks_are_logged_and_change_nothing(hook, autojump_clock, caplog):
    job = with_hooks(
        FakeModel(), session_before_compact=hook, before_compaction=hook, after_compaction=hook
    )
    summary = await compact(job)
    await job.plugins.after_compaction(summary.as_result(job))
    assert summary.text == "They talked."
    assert len(caplog.records) == 3


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (lambda api: api.on("before_compact", print), "Unknown hook"),
        (lambda api: api.on("before_compaction", "print"), "must be a function"),
        (lambda api: [api.register_compaction_provider("a", print) for _ in "12"], "Two plugins"),
        (never, "plain function"),
    ],
)
def test_a_mistaken_plugin_is_refused_at_the_start(plugin, cause):
    with pytest.raises(ConfigError, match=cause):
        load_plugins([plugin])


async def test_installed_plugins_are_found_and_a_broken_one_is_skipped(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "terse_plugin.py").write_text(
        "def register(api):\n"
        "    api.register_compaction_provider('terse', lambda request: 'Terse.')\n"
    )
    metadata = tmp_path / "terse_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: terse-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[turnkeeper.plugins]\nbroken = terse_plugin:absent\nterse = terse_plugin:register\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    job = job_for(chat(32), FakeModel(), plugins=load_plugins(), config={"provider": "terse"})

    assert (await compact(job)).text.startswith("Terse.")
    assert "'broken' could not be loaded" in caplog.text


@pytest.mark.parametrize("folder", ["a-1.dist-info", "a.egg-info", "A-1.DIST-INFO"])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_plugin_is_found_however_its_package_was_installed(tmp_path, monkeypatch, folder, zipped):
    (metadata := tmp_path / "site" / folder).mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: a\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[turnkeeper.plugins]\nmine = a:register\n")
    site = str(metadata.parent)
    monkeypatch.syspath_prepend(shutil.make_archive(site, "zip", site) if zipped else site)

    assert [entry_point.name for entry_point in installed_plugins()] == ["mine"]
