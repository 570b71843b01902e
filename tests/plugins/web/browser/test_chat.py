"""The chat loses nothing that was typed, and shows nothing false."""

import base64
import re

import pytest

from tests.model_server import Hold, Reply, call, failure
from tests.plugins.web.browser.test_ui import expect, go, idle, press, ready, say
from tests.plugins.web.rig import GREET

pytestmark = pytest.mark.browser

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def reopen(page):
    """Close the tab, and open its address in a new one."""
    other = page.context.new_page()
    address = page.url
    page.close()
    other.goto(address)
    ready(other)
    return other


def sessions(page):
    return page.evaluate("fetch('/api/sessions').then((it) => it.json())")


def test_what_is_typed_outlasts_its_tab(open_ui, model):
    model.script.append(call("ask_user", question="Which city?"))
    page = open_ui()
    say(page, "Book a trip.")
    page.get_by_label("Your answer").fill("Os")
    say(page, "And a hotel.", "Alt+Enter")
    page.locator("#message").fill("Half a thou")
    page = reopen(page)
    expect(page.get_by_label("Your answer")).to_have_value("Os")
    page.get_by_label("Your answer").press("Escape")
    expect(page.locator("#message")).to_have_value("And a hotel.\n\nHalf a thou")
    page = reopen(page)
    expect(page.locator("#message")).to_have_value("And a hotel.\n\nHalf a thou")
    other = page.context.new_page()
    other.goto(page.url)
    ready(other)
    other.locator("#message").fill("Another tab's.")
    page.reload()
    expect(page.locator("#message")).to_have_value("And a hotel.\n\nHalf a thou")


def test_a_new_session_runs_where_its_page_says(open_ui, model, tmp_path):
    model.script.extend(["One.", "Two.", "Three."])
    (other := tmp_path / "other").mkdir()
    page = open_ui()
    ready(page)
    page.locator("#message").fill("/help ")
    page.keyboard.press("Enter")
    expect(page.locator("#output")).to_contain_text("List the commands.")
    assert sessions(page) == []
    expect(page.locator("#sessions a")).to_have_count(0)
    say(page, "First.")
    go(page, "New session")
    page.locator("#workspace").fill("other")
    page.locator("#message").fill("Second.")
    go(page, "First.")
    page.go_back()
    ready(page)
    page.locator("#message").press("Enter")
    expect(page.locator(".reply")).to_have_text("Two.")
    expect(page.locator("#title")).to_contain_text(str(other))


def test_a_page_from_the_back_forward_cache_starts_another_session(open_ui, model):
    model.script.extend(["One.", "Two."])
    page = open_ui()
    page.route("**/sessions/*", lambda route: route.fulfill(status=204))  # The page stays, as in that cache.
    for count, text in enumerate(["First.", "Second."], 1):
        ready(page)
        page.locator("#message").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#sessions a")).to_have_count(count)
        expect(page.locator("#message")).to_have_value("")
        page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
    expect(page.locator("#sessions a")).to_have_text(["Second.", "First."])


def test_a_message_runs_once_despite_a_double_click_or_a_lost_response(open_ui, model):
    model.script.extend(["One.", "Two.", Reply(["Thr", hold := Hold(), "ee."])])
    page = open_ui()

    def lose(route):
        route.fetch()
        route.abort()

    page.route("**/say", lose, times=1)
    say(page, "First.")
    expect(page.locator(".reply")).to_have_text("One.")
    page.route("**/say", lose, times=3)
    page.locator("#message").fill("Second.")
    page.keyboard.press("Enter")
    expect(page.locator(".toast")).to_contain_text("it will not run twice")
    page.reload()
    say(page, "Second.")
    expect(page.locator(".toast")).to_contain_text("had already arrived")
    idle(page)
    page.locator("#message").fill("Third.")
    box = page.get_by_role("button", name="Send").bounding_box()
    for _ in range(2):
        page.mouse.click(box["x"] + 16, box["y"] + 16)
        expect(page.locator("#draft")).to_contain_text("Thr")
    hold.release()
    expect(page.locator(".said, .reply")).to_have_text(
        ["First.", "One.", "Second.", "Two.", "Third.", "Three."]
    )
    assert len(sessions(page)) == 1


def test_a_wait_is_counted_and_a_failure_holds_the_queue_until_retry(open_ui, model):
    def refuse(request):
        hold.released.wait()
        return failure(400, "No credit.")

    hold = Hold()
    model.script.extend([refuse, "One.", "Two.", failure(429, headers={"retry-after": "100"})])
    page = open_ui()
    say(page, "First.")
    say(page, "Second.", "Alt+Enter")
    expect(page.locator(".silence")).to_be_attached()
    page.evaluate("() => { const now = Date.now; Date.now = () => now() + 20_000; }")
    expect(page.locator(".silence")).to_be_visible()
    expect(page.locator(".silence")).to_contain_text(re.compile(r"No word .* given up in \d min"))
    hold.release()
    expect(page.locator(".queued")).to_contain_text("Waits until you go on")
    assert len(model.requests) == 1
    press(page, "Retry")
    expect(page.locator(".said, .reply")).to_have_text(["First.", "One.", "Second.", "Two."])
    say(page, "Third.")
    expect(page.locator("#draft")).to_contain_text(re.compile(r"Trying again \(1\) in (1 min )?\d+ s"))


def test_a_slow_command_is_shown_and_can_be_stopped(open_ui, model):
    model.script.extend(["Long. " * 500, Reply(["Summ", hold := Hold()])])
    page = open_ui()
    say(page, "Talk.")
    expect(page.locator(".reply")).to_be_visible()
    idle(page)
    say(page, "/compact")
    hold.wait()
    expect(page.locator("#status")).to_contain_text("Running /compact for")
    say(page, "Next.")
    expect(page.locator(".queued")).to_contain_text("Next.")
    press(page, "Stop")
    expect(page.locator("#output")).to_have_text("/compact was stopped.")
    expect(page.locator("#message")).to_have_value("Next.")


def test_long_output_says_that_it_is_cut_and_keeps_its_readers_place(open_ui, model, tmp_path):
    command = "seq 6000; until [ -e go ]; do sleep 0.05; done; seq 6001 9000"
    model.script.extend([call("bash", command=command), "Done."])
    page = open_ui()
    say(page, "Count.")
    expect(tail := page.locator(".tail")).to_contain_text("6000")
    expect(page.locator(".tool .cut")).to_contain_text("characters of the output are not shown")
    page.evaluate("document.querySelector('.tail').scrollTop = -500")  # In one step, as the card is redrawn.
    (tmp_path / "go").touch()
    expect(page.locator(".tool.done")).to_be_visible()
    assert tail.evaluate("(it) => it.scrollTop") == -500 and "9000" not in tail.inner_text()
    press(page, "Show the latest output")
    expect(page.locator(".tool .terminal")).to_contain_text("8999")
    expect(page.locator(".tool .cut")).to_be_visible()


def test_jobs_run_fail_and_stop_and_a_killed_server_leaves_an_interrupted_turn(open_ui, model, tmp_path):
    failing = call(
        "bash", command="echo up; until [ -e go ]; do sleep 0.05; done; exit 3", run_in_background=True
    )
    endless = call("bash", command="sleep 600", run_in_background=True)
    model.script.extend([[failing, endless], "Started.", Reply(["Hal", Hold()]), "Whole."])
    page = open_ui()
    say(page, "Serve.")
    expect(page.locator(".reply")).to_have_text("Started.")
    expect(page.locator(".tool.running")).to_have_count(2)
    expect(page.locator(".tool .tail")).to_have_text("up")
    (tmp_path / "go").touch()
    expect(page.locator(".tool.failed")).to_contain_text("Exit status 3")
    page.locator("#jobs").get_by_role("button", name="Stop job-2").click()
    expect(page.locator(".tool.stopped")).to_be_visible()
    say(page, "More.")
    expect(page.locator("#draft")).to_contain_text("Hal")
    assert "The user stopped the background job job-2." in "".join(model.requests[-1].user_texts)
    page.server.kill()
    page.server.wait()
    again = open_ui()
    go(again, "Serve.")
    expect(again.locator(".note.interrupted")).to_contain_text("interrupted")
    expect(again.locator(".tool")).to_have_class(["tool failed", "tool stopped"])
    press(again, "Continue")
    expect(again.locator(".reply").last).to_have_text("Whole.")


def test_the_sidebar_keeps_its_search_and_place_and_tells_forks_apart(open_ui, model):
    model.script.extend(["Paris."] * 2)
    page = open_ui()
    say(page, "The capital?")
    expect(page.locator(".reply")).to_be_visible()
    page.get_by_label("Search sessions").fill("paris")
    expect(page.locator("#sessions small")).to_have_count(1)
    page.evaluate("""async () => {
        const { api } = await import('/static/dom.js'), path = `/api${location.pathname}`;
        for (let n = 0; n < 30; n++) await api('POST', `${path}/fork`);
        await api('PATCH', path, { title: 'Capitals' });
    }""")
    expect(page.locator("#sessions small")).to_have_count(31)
    expect(page.locator("#sessions .badge")).to_have_count(30)
    expect(page).to_have_title("Capitals · Snaffle")
    press(page, "Session actions")
    press(page, "Rename")
    expect(page.get_by_label("Title")).to_have_value("Capitals")
    page.keyboard.press("Escape")
    with page.expect_navigation():
        page.locator("#sessions a").last.click()
    expect(page.locator("#sessions small")).to_have_count(31)
    expect(page.get_by_label("Search sessions")).to_have_value("paris")
    expect(page.locator("#sessions a").last).to_be_in_viewport()


def test_files_are_attached_kept_and_handed_back(open_ui, model, tmp_path):
    model.script.append(Reply(["Look", Hold()]))
    (tmp_path / "calc.py").write_text("one = 1\n")
    page = open_ui()
    ready(page)

    def attach(name, data):
        page.locator("#picker").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})
        expect(page.locator("#files")).to_contain_text(name)

    attach("dot.png", PNG)
    attach("<b>.txt", "<i>Größe</i>".encode("utf-16"))
    attach("junk.bin", b"\0\xff")
    page.locator("#message").fill("See @calc.py")
    page.locator("#message").press("Enter")
    expect(page.locator(".toast")).to_contain_text("junk.bin is not a PNG")
    press(page, "Remove junk.bin")
    page = reopen(page)
    expect(page.locator("#files button")).to_have_text(["dot.png", "<b>.txt"])
    say(page, "See @calc.py")
    expect(page.locator(".said summary")).to_have_text(["calc.py", "<b>.txt"])
    expect(page.locator(".said img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#sessions a")).to_have_text(["See @calc.py"])
    expect(page.locator("#draft")).to_contain_text("Look")
    assert "<i>Größe</i>" in "".join(model.requests[0].user_texts) and b"image/png" in model.requests[0].raw
    attach("more.txt", b"More.")
    attach("dot.png", PNG)
    say(page, "And @calc.py", "Alt+Enter")
    expect(page.locator("#files button")).to_have_count(0)
    press(page, "Take back this message")
    expect(page.locator("#files button")).to_have_text(["more.txt", "image.png"])
    expect(page.locator("#message")).to_have_value("And @calc.py")


def test_a_plan_is_accepted_and_its_changes_are_shown_undone_and_redone(open_ui, model, tmp_path):
    (prices := tmp_path / "prices.yml").write_text(
        "- {id: budget, config: {prices: {compatible/x: {input: 1000, output: 2000}}}}"
    )
    write = call("write", file_path="a.txt", content="<one>\n")
    model.script.extend([write, call("propose_plan", plan="1. Write **it**."), write, "Done."])
    page = open_ui(prices)
    ready(page)
    page.get_by_label("Plan").check()
    say(page, "Write it.")
    expect(page.locator(".approval strong")).to_have_text("it")
    expect(page.get_by_label("Plan", exact=True)).to_be_checked()
    assert not (written := tmp_path / "a.txt").exists()
    press(page, "Accept")
    press(page, "Show changes")
    expect(page.locator("#output :is(.file, .added)")).to_have_text(["a.txt", "+<one>"])
    expect(page.get_by_label("Plan", exact=True)).not_to_be_checked()
    expect(page.locator("#meter")).to_contain_text("$0.08")
    press(page, "Undo")
    expect(page.locator("#transcript > *")).to_contain_text(["was undone"])
    expect(page.locator(".said")).to_have_count(0)
    assert not written.exists()
    press(page, "Redo")
    expect(page.locator(".reply")).to_have_text("Done.")
    assert written.exists()
    page.get_by_label("Plan", exact=True).click()
    expect(page.get_by_label("Plan", exact=True)).to_be_checked()


def test_an_approval_waits_for_another_server_and_can_be_kept(open_ui, model, tmp_path):
    (rules := tmp_path / "rules.yml").write_text("- {id: permissions, config: {ask: [greet]}}")
    model.script.extend([call("greet", name=name) for name in ("Ada", "Bo", "Cy")] + ["Done."])
    page = open_ui(GREET, rules)
    say(page, "Greet them.")
    press(page, "Later")
    expect(page.locator(".note.paused")).to_be_visible()
    say(page, "/model compatible/y")
    expect(page.locator("#output")).to_contain_text("compatible/y")
    page.server.terminate()
    page.server.wait()
    page = open_ui(GREET, rules)
    go(page, "Greet them.")
    expect(page.locator(".approval > pre")).to_contain_text("Ada")
    press(page, "Allow once")
    expect(page.locator(".approval > pre")).to_contain_text("Bo")
    page.get_by_role("button", name="Always allow").click()
    expect(page.locator(".reply")).to_have_text("Done.")
    expect(page.locator(".tool.done")).to_have_count(3)
    assert model.requests[-1].body["model"] == "y"


def test_the_calls_that_a_tool_makes_are_shown_inside_it(open_ui, model, tmp_path):
    (tmp_path / "both.py").write_text(
        "from snaffle.services.tools import Call, Tools, tool\n"
        "def apply(tools: Tools):\n"
        "    @tool\n"
        "    async def both(call: Call) -> str:\n"
        "        'Greet twice.'\n"
        "        for name in ('Ada', None):\n"
        "            await tools.call_nested(call, 'greet', {'name': name})\n"
        "        return 'Greeted.'\n"
        "    tools.register(both)\n"
    )
    (patch := tmp_path / "both.yml").write_text("- insert: [{id: both, name: ./both.py}]")
    model.script.extend([call("both"), "Done."])
    page = open_ui(GREET, patch)
    say(page, "Go.")
    for _ in ("live", "reloaded"):
        expect(page.locator(".reply")).to_have_text("Done.")
        expect(page.locator("#transcript > .tool")).to_have_class(["tool done"])
        expect(page.locator(".nested .tool")).to_have_class(["tool done", "tool failed"])
        page.reload()


def test_files_are_pasted_and_dropped(open_ui, model):
    model.script.append("Seen.")
    page = open_ui()
    ready(page)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("""async () => {
      const canvas = new OffscreenCanvas(2, 2);
      canvas.getContext("2d");
      await navigator.clipboard.write([new ClipboardItem({"image/png": await canvas.convertToBlob()})]);
    }""")
    page.locator("#message").press("ControlOrMeta+V")
    expect(page.locator("#files button")).to_have_text(["image.png"])

    def send(type, name, *texts):
        """Return whether the browser would go on to do what it usually does."""
        return page.evaluate(
            """([type, name, texts]) => {
              const data = new DataTransfer();
              data.items.add(new File([`In ${name}.`], name));
              for (const text of texts) data.setData(text, name);
              const init = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
              const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, init);
              return document.querySelector("#message").dispatchEvent(event);
            }""",
            [type, name, texts],
        )

    assert send("paste", "of-an-office-program.txt", "text/plain", "text/html")
    assert not send("paste", "copied.txt", "text/plain")
    expect(page.locator("#files button")).to_have_count(2)
    assert not send("dragover", "dropped.txt") and not send("drop", "dropped.txt")
    expect(page.locator("#files button")).to_have_text(["image.png", "copied.txt", "dropped.txt"])
    say(page, "Look.")
    expect(page.locator(".reply")).to_have_text("Seen.")
    assert all(
        part in model.requests[0].raw for part in (b"image/png", b"In copied.txt.", b"In dropped.txt.")
    )


def test_a_path_is_completed_in_the_chosen_workspace(open_ui, model, tmp_path):
    model.script.append(Reply(["Look", Hold()]))
    (folder := tmp_path / "other/my src").mkdir(parents=True)
    for name in "<b>.py", "calc.py", "cart.py":
        (folder / name).write_text(f"In {name}.")
    page = open_ui()
    ready(page)
    box, offers = page.locator("#message"), page.locator("#offers button")
    page.locator("#workspace").fill("other")
    box.fill("See  now.")
    box.evaluate("(box) => box.setSelectionRange(4, 4)")
    page.keyboard.type("@M")
    expect(offers).to_have_text(['@"my src/'])
    page.keyboard.press("Tab")
    expect(offers).to_have_text([f'@"my src/{name}"' for name in ("<b>.py", "calc.py", "cart.py")])
    late = []
    page.route("**/ui/mentions", lambda route: late.append(route), times=1)
    page.keyboard.type("c")
    expect(offers).to_have_count(2)
    for key in "ArrowDown", "ArrowDown":
        page.keyboard.press(key)
    before = offers.last.element_handle()
    while not late:
        page.wait_for_timeout(10)
    late[0].continue_()  # The server's answer replaces the offers, and the choice stays.
    page.wait_for_function("(button) => !button.isConnected", arg=before)
    page.keyboard.press("Enter")
    expect(box).to_have_value('See @"my src/cart.py"  now.')
    say(page, box.input_value())
    expect(page.locator("#draft")).to_contain_text("Look")
    assert "In cart.py." in "".join(model.requests[0].user_texts)
    box.fill("@")
    expect(offers).to_have_count(1)
    page.keyboard.press("Escape")  # It closes the menu, and does not stop the turn.
    expect(offers).to_have_count(0)
    box.fill("/he")
    page.keyboard.press("Tab")
    expect(box).to_have_value("/help ")
    assert sessions(page)[0]["state"] == "running"


def test_a_budget_is_set_shown_and_lifted(open_ui, model):
    model.script.extend(["One.", "Two."])
    page = open_ui()
    say(page, "First.")
    expect(page.locator(".reply")).to_have_text("One.")
    press(page, "Session actions")
    press(page, "Budget")
    page.get_by_label("Tokens, in and out").fill("15")
    press(page, "Save")
    expect(page.locator("#meter button")).to_contain_text("15 tokens")
    say(page, "Second.")
    expect(page.locator(".note.budget")).to_contain_text("The budget of 15 tokens is spent")
    press(page, "Change the budget")
    expect(page.get_by_label("Tokens, in and out")).to_have_value("15")
    page.get_by_label("Tokens, in and out").fill("")
    press(page, "Save")
    expect(page.locator("#meter button")).to_have_count(0)
    say(page, "Go on.")
    expect(page.locator(".reply").last).to_have_text("Two.")
