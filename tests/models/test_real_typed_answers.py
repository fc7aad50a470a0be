"""A real model on a real llama-server gives a value of the type that was asked for."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field

import turnkeeper
from tests.model_servers import GRANITE, llama_server

pytestmark = pytest.mark.real_model


class Triage(BaseModel):
    team: Literal["billing", "shipping"]
    urgency: int = Field(ge=1, le=5)


async def test_the_server_enforces_the_schema(tmp_path):
    with llama_server(2048, GRANITE) as origin:
        provider = {"baseUrl": f"{origin}/v1", "models": [{"id": GRANITE, "maxTokens": 100}]}
        async with turnkeeper.open_runtime(
            tmp_path,
            config={"models": {"providers": {"llama": provider}}},
            instructions="Choose the team for each customer's message.",
        ) as runtime:
            text = "Shipping is slow: my parcel has not been delivered."
            run = await runtime.session().send(text, output=Triage, temperature=0)
            reply = await run.reply()
    assert isinstance(reply.output, Triage)
    assert (reply.output.team, reply.left_out) == ("shipping", ())
