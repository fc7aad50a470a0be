"""Typed answers, files and tools' progress, over the wire."""

import pytest
from pydantic import BaseModel, Field

from tests.client.scripted import TOKEN
from turnkeeper import InvalidRequestError, ToolContext, connect, open_gateway, open_runtime
from turnkeeper.testing import InlineDisk, ScriptedModel, call


class Total(BaseModel):
    dollars: int = Field(gt=0)


async def add_up(context: ToolContext) -> str:
    context.progress("Adding", done=1)
    return "12"


async def test_a_schema_a_file_and_settings_go_out_and_progress_and_a_value_come_back(tmp_path):
    model = ScriptedModel(call("add_up"), '{"dollars": 0}', '{"dollars": 12}', '{"value": null}')
    options = {"config": {"gateway": {"auth": {"token": TOKEN}}}, "disk": InlineDisk()}
    async with (
        open_runtime(tmp_path, models=[model], tools=[add_up], **options) as runtime,
        open_gateway(runtime, port=0) as gateway,
        connect(gateway.url, token=TOKEN) as client,
    ):
        await client.request("sessions.subscribe", {})
        with client.events("agent", "session.tool") as feed:
            files, settings = [("bill.pdf", b"%PDF-1.7")], {"toolChoice": "add_up"}
            run = await client.send("main", "Total?", files=files, output=Total, **settings)
            assert (await run.reply()).output == Total(dollars=12)
            async for event in feed:
                if event.payload["data"].get("phase") == "update":
                    assert event.payload["data"]["progress"] == {"text": "Adding", "done": 1}
                    break
            assert (await anext(feed)).payload["data"]["progressText"] == "Adding"
        waited = await client.request("agent.wait", {"runId": run.id})
        assert waited["output"] == {"dollars": 12}

        asked = {"sessionKey": "main", "message": "Nothing?", "idempotencyKey": "k"}
        with pytest.raises(InvalidRequestError, match="cannot be checked"):
            await client.request("chat.send", asked | {"outputSchema": {"type": "text"}})
        await client.request("chat.send", asked | {"outputSchema": {"type": "null"}})
        assert (await client.request("agent.wait", {"runId": "k"}))["output"] is None
    first = model.requests[0]
    assert (first.messages[0].blocks[1].name, first.tool_choice) == ("bill.pdf", "add_up")
