import signal
import threading

import pytest

from tests.examples.bot_api import BotApi
from tests.examples.waiting import PATIENCE_SECONDS, until
from tests.mock_provider import Say, last_user_text

pytestmark = pytest.mark.examples

ONE, TWO, GROUP = 101, 102, -500


@pytest.fixture
def telegram():
    with BotApi() as api:
        yield api


@pytest.fixture
def start_bot(telegram, python):
    return lambda: python("telegram_bot.py", TELEGRAM_API_URL=telegram.url, TELEGRAM_TOKEN="1:test")


def kill(bot):
    bot.kill()
    bot.wait()


def test_two_people_and_a_group_stay_apart_and_the_tool_knows_who_asks(
    provider, telegram, start_bot
):
    def respond(body):
        if (last := body["messages"][-1])["role"] == "tool":
            return last["content"]
        return Say(calls=[("my_orders", {})])

    provider.respond = respond
    telegram.write(ONE, "My orders? My word is apple.")
    telegram.write(TWO, "My orders? My word is pear.")
    telegram.write(ONE, "Our word is plum.", GROUP)
    telegram.write(TWO, "@help_bot my orders?", GROUP)
    bot = start_bot()
    until(lambda: len(telegram.sent) == 3)
    bot.send_signal(signal.SIGINT)
    bot.wait(PATIENCE_SECONDS)

    kettle, mugs = '["a kettle, shipped on Monday"]', '["two mugs, waiting for payment"]'
    assert dict(telegram.sent) == {ONE: kettle, TWO: mugs, GROUP: mugs}
    heard = [[w for w in ("apple", "pear", "plum") if w in str(each)] for each in provider.requests]
    assert sorted(heard) == [["apple"]] * 2 + [["pear"]] * 2 + [["plum"]] * 2


@pytest.mark.parametrize("confirmed", [True, False], ids=["confirmed", "sent again"])
def test_a_kill_in_mid_reply_loses_and_repeats_nothing(provider, telegram, start_bot, confirmed):
    telegram.forgets = confirmed
    provider.script(Say("Half of a", hold=threading.Event()))
    telegram.write(ONE, "first")
    telegram.write(ONE, "second")
    bot = start_bot()
    until(lambda: provider.requests and not (confirmed and telegram.unconfirmed))
    kill(bot)
    assert telegram.sent == []

    telegram.write(ONE, "third")
    start_bot()
    until(lambda: "re: third" in telegram.texts(ONE))
    assert telegram.texts(ONE) == ["re: first", "re: second", "re: third"]


def test_a_reply_that_a_kill_kept_from_telegram_is_sent_again_not_made_again(
    provider, telegram, start_bot
):
    telegram.refusals.append(None)
    telegram.write(ONE, "hello")
    bot = start_bot()
    until(lambda: not telegram.refusals)
    kill(bot)

    start_bot()
    until(lambda: telegram.sent)
    assert telegram.sent == [(ONE, "re: hello")]
    assert len(provider.requests) == 1


def test_a_block_a_rate_limit_and_a_long_reply_stop_nothing(provider, telegram, start_bot):
    provider.respond = lambda body: last_user_text(body) * 5000
    telegram.refusals.extend([403, 429])
    telegram.write(ONE, "a")
    start_bot()
    until(lambda: len(telegram.refusals) < 2)
    telegram.write(TWO, "🙂")
    until(lambda: "".join(telegram.texts(TWO)) == "🙂" * 5000)
