import pytest
import trio

from snaffle import Call, Text, tool
from snaffle.services.cards import GenericCard
from snaffle.services.tools import AddContext, Deny, PostExecute, PreExecute
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, text

SECRET = 'sk-"front"\\0123456789-back'


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)


def giving(value, **options):
    @tool(timeout=1, **options)
    async def leak(call: Call):
        if isinstance(value, Exception):
            raise value
        if value is None:
            call.progress(SECRET)
            await trio.sleep_forever()
        return value

    return leak


def assert_no_leak(rig):
    seen = repr([rig.agent.session.events, rig.model.requests, rig.notices])
    assert "front" not in seen and "-back" not in seen


@pytest.mark.parametrize(
    "definition",
    [
        giving(f"key={SECRET}"),
        giving({"key": SECRET}),
        giving([Text(SECRET[:12]), Text(SECRET[12:])]),
        giving(KeyError(SECRET)),
        giving(None),
        giving({"key": SECRET}, render=lambda arguments, value: "[secret]"),
        giving("[secret]", present_result=lambda arguments, value: GenericCard("t", SECRET)),
        giving("[secret]", present_call=lambda arguments: GenericCard(SECRET)),
        giving("x" * 14_838 + SECRET + "x" * 50_000),
    ],
    ids=["text", "json", "blocks", "error", "timeout", "value", "result card", "call card", "across a cut"],
)
async def test_a_credential_reaches_neither_the_log_nor_the_model(definition, autojump_clock):
    async with open_rig(definition) as rig:
        assert "[secret]" in text((await rig.turn(call("leak")))[0])
        assert_no_leak(rig)


@pytest.mark.parametrize(("stage", "answer"), [(PreExecute, Deny(SECRET)), (PostExecute, AddContext(SECRET))])
async def test_nor_does_one_that_a_policy_says(stage, answer):
    async with open_rig(giving("")) as rig:
        await rig.listen(stage, lambda event: answer)
        assert "[secret]" in text((await rig.turn(call("leak")))[0])
        assert_no_leak(rig)


async def test_a_key_that_appears_during_the_call_is_masked(monkeypatch):
    @tool
    async def log_in() -> str:
        monkeypatch.setenv("FRESH_TOKEN", "fresh-0123456789")
        return "fresh-0123456789"

    async with open_rig(log_in) as rig:
        assert await rig.says("log_in") == "[secret]"
