"""The Tools and Trajectory views."""

import json
import re

import pytest

from tests.model_server import Call, call
from tests.plugins.web.browser.test_ui import expect, go, idle, press, ready, say
from tests.plugins.workspace.rig import needs_sandbox

pytestmark = pytest.mark.browser

BANK = '''
"""Moves money, to try the views with."""
from typing import Literal

import attrs
import trio

from snaffle import Call, tool
from snaffle.services.tools import Tools


@attrs.frozen
class Stop:
    city: str
    nights: int = 1


@tool
async def transfer(source: str, target: str) -> str:
    """Move it."""
    return f"from {source} to {target}"


@tool
async def book(
    call: Call, note: str | None = "x", name: str = "y", text: str = "", kind: Literal["a", "b"] = "a",
    id: int = 0, stops: tuple[Stop, ...] = (),
) -> str:
    """Book it."""
    return f"{call.json} in {call.agent.workspace}"


@tool(parallel=True)
async def huge(size: int) -> str:
    """Say a lot."""
    if size < 0:
        try:
            {}["size"]
        except KeyError as error:
            raise ValueError("as it ran") from error
    return "x" * size


@tool
async def slow(call: Call) -> str:
    """Never end."""
    call.progress("Counting…")
    try:
        await trio.sleep_forever()
    finally:
        (call.agent.workspace / "stopped").touch()


def apply(tools: Tools):
    @tool
    async def both(call: Call) -> str:
        """Call two others."""
        for size in 1, -1:
            await tools.call_nested(call, "huge", {"size": size})
        return "Called."

    for each in transfer, book, huge, slow, both:
        tools.register(each)
'''


@pytest.fixture
def bank(tmp_path):
    (tmp_path / "bank.py").write_text(BANK)
    (patch := tmp_path / "bank.yml").write_text("- insert: [{id: bank, name: ./bank.py}]\n")
    return patch


def visit(page, address):
    page.goto(address)
    ready(page)


def content(page):
    return page.locator("#result .beside pre").last


def test_a_page_whose_stream_is_refused_pairs_again(open_ui):
    page = open_ui(with_model=False)
    page.route("**/ui/live?*", lambda route: route.fulfill(status=401))
    visit(page, "/tools")
    with page.expect_response(lambda each: each.url.endswith("/pair") and each.status == 204):
        pass


def test_a_form_with_no_model_set_up(open_ui, bank, tmp_path):
    page, source = open_ui(bank, with_model=False), tmp_path / "bank.py"
    visit(page, "/tools/transfer")
    page.get_by_label("source").fill("A")
    page.get_by_label("target").fill("B")
    source.write_text(BANK.replace("source: str, target: str", "target: str, source: str, fee: int = 0"))
    expect(page.locator("#call .field > span > .mono")).to_have_text(["target", "source", "fee"])
    page.keyboard.press("Control+Enter")
    expect(content(page)).to_have_text("from A to B")
    page.get_by_label("fee").fill("one")
    press(page, "Run")
    expect(page.locator("#call .outcome")).to_contain_text("fee is not valid JSON")
    expect(page.locator("#result")).to_be_empty()

    visit(page, "/tools/book")
    for _ in range(3):
        press(page, "Add to stops")
    for index, city in enumerate(["Oslo", "Rome", "007"]):
        page.get_by_label("city").nth(index).fill(city)
    page.get_by_role("button", name="Remove this item").nth(1).click()
    page.get_by_label("nights").last.fill("2")
    page.get_by_label("kind").select_option("b")
    page.get_by_label("kind").press("Control+Enter")
    expect(content(page)).to_contain_text('{"kind":"b","stops":[{"city":"Oslo"},{"city":"007","nights":2}]}')

    visit(page, "/tools/huge")
    page.get_by_label("size").fill("100000")
    press(page, "Run")
    expect(content(page)).to_contain_text("of 100000 characters are left out")
    expect(page.locator(".decisions")).to_contain_text("result-limits")
    source.write_text("def broken(:\n" * 99)
    expect(page.locator("#toasts")).to_contain_text("SyntaxError")
    page.get_by_label("size").fill("-1")
    press(page, "Run")
    expect(page.locator("#result")).to_contain_text(
        re.compile(r'raise ValueError\("as it ran"\).*Caused by KeyError.*\{\}\["size"\]', re.S)
    )

    visit(page, "/tools/slow")
    press(page, "Run")
    expect(page.locator("#progress")).to_have_text("Counting…")
    expect(page.locator("#sessions a")).to_have_count(0)
    press(page, "Stop")
    expect(page.locator("#call .outcome")).to_have_text("Stopped.")
    while not (tmp_path / "stopped").exists():
        page.wait_for_timeout(20)


def test_running_again_makes_the_same_call_in_the_same_workspace(open_ui, model, bank, tmp_path_factory):
    exact = {"note": None, "name": "", "text": "a\r\nb", "id": 2**60 + 1}
    wrong = [{"kind": "c"}, {"colour": "red"}, {"stops": [{"nights": 2}]}]
    calls = [call("book", **arguments) for arguments in (exact, *wrong)]
    model.script.extend([[*calls, Call("book", '{"id": ')], "Done."])
    page, elsewhere = open_ui(bank), tmp_path_factory.mktemp("elsewhere")
    page.get_by_label("Workspace").fill(str(elsewhere))
    say(page, "Book.")
    expect(page.locator(".reply")).to_have_text("Done.")
    links = [link.get_attribute("href") for link in page.get_by_role("link", name="Inspect book").all()]
    visit(page, links.pop())
    expect(page.locator("#inspector .buttons > *")).to_have_text(["Fork from here"])
    for index, link in enumerate(links):
        visit(page, link)
        go(page, "Edit and run again")
        press(page, "Run")
        sent = page.locator("#result > pre").first
        assert json.loads(sent.text_content()) == calls[index].arguments
        if index:
            expect(page.locator("#result .failed")).to_contain_text("Invalid arguments")
        else:
            expect(content(page)).to_contain_text(f" in {elsewhere}")


@needs_sandbox
def test_failures_parallel_and_nested_calls_the_keys_and_a_fork(open_ui, model, bank, browser):
    pair = [call("huge", size=1), call("huge", size=2)]
    model.script.extend([pair, call("bash", command="exit 3"), call("both"), "Done.", "Went on."])
    page = open_ui(bank)
    say(page, "Go.")
    expect(page.locator(".reply")).to_have_text("Done.")
    idle(page)
    go(page, "Trajectory")
    expect(page.locator("#timeline .tools")).to_have_count(6)
    bars = page.locator("#timeline .tools", has_text="huge")
    assert len({bar.get_attribute("data-seq") for bar in bars.all()}) == 4

    page.get_by_label("Failed").check()
    expect(page.locator(".row b")).to_have_text(["bash", "huge"])
    page.locator(".row").last.click()
    page.get_by_label("Failed").uncheck()
    expect(page.get_by_role("img", name="Called by both")).to_have_count(4)
    page.locator("#inspector").get_by_role("link", name="both").click()
    expect(page.locator(".made")).to_have_text(['huge{"size": 1}', 'huge{"size": -1}failed'])

    page.locator("#timeline .failed", has_text="bash").click()
    expect(page.locator("#inspector")).to_contain_text("failed: exit status 3")
    address = page.url
    page.keyboard.press("ArrowUp")
    expect(page.locator(".row[aria-current]")).to_be_focused()
    expect(page.locator("#inspector h2")).to_have_text("Step 2")
    page.keyboard.press("Tab")
    expect(page.locator("#close-inspector")).to_be_focused()

    with browser.new_context() as stranger:
        tab = stranger.new_page()
        tab.goto(address)
        expect(tab.get_by_role("heading")).to_contain_text("not signed in")
        tab.goto(page.sign_in_url)
        expect(tab.locator("#inspector h2")).to_have_text("bash")
        assert tab.url == address

    visit(page, address)
    with page.expect_navigation():
        press(page, "Fork from here")
    ready(page)
    expect(page.locator("#status")).to_contain_text("It runs bash again.")
    press(page, "Continue")
    expect(page.locator(".reply")).to_have_text("Went on.")
    expect(page.locator(".tool.failed")).to_contain_text("exit status 3")
    expect(page.locator("#transcript > .tool.unfinished")).to_have_count(1)
    assert model.requests[-1].user_texts == model.requests[0].user_texts


def test_one_red_bar_among_many_and_the_place_after_a_search(open_ui, model, bank):
    model.script.extend([[call("huge", size=-1 if n == 250 else n + 1) for n in range(500)], "Done."])
    page = open_ui(bank)
    say(page, "Go.")
    expect(page.locator(".reply")).to_have_text("Done.")
    go(page, "Trajectory")
    box = page.locator("#timeline .failed").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#inspector")).to_contain_text('"size": -1')
    page.get_by_label("Search events").fill("no such words")
    expect(page.locator(".row")).to_have_count(0)
    page.get_by_label("Search events").fill("")
    expect(page.locator(".row[aria-current]")).to_be_in_viewport()
