import re
import shutil

import pytest

from tests.model_server import Hold, Reply, call
from tests.plugins.web.rig import EXAMPLES, GREET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser


def ready(page):
    page.wait_for_selector("html[data-ready]", state="attached")


def go(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).click()
    ready(page)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def say(page, text, key="Enter"):
    ready(page)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press(key)
    page.wait_for_url("**/sessions/*")
    ready(page)
    expect(page.locator("#message")).to_have_value("")


def idle(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_the_three_tutorials(open_ui, model):
    page = open_ui(*(EXAMPLES / name / "patch.yml" for name in ("greet", "weather", "codepoints")))
    for prompt, wanted, result in [
        ("Use the greet tool to greet Ada.", call("greet", name="Ada"), "Hello, Ada!"),
        ("北京现在天气怎么样?", call("get_city_weather", city="北京"), "sunny"),
        (
            "Count the code points in Agent 工具.",
            call("count_codepoints", text="Agent 工具"),
            "Unicode 码点数:8",
        ),
    ]:
        model.script.extend([wanted, lambda request: f"**It says** {request.tool_results[-1]}"])
        say(page, prompt)
        expect(page.locator(".tool.done", has_text=wanted.name)).to_contain_text(result)
        expect(page.locator(".reply").last).to_contain_text(result)
        idle(page)
    expect(page.locator(".reply strong")).to_have_count(3)
    expect(page.locator(".tool .owner")).to_have_text(["greet", "weather", "codepoints"])
    expect(page.locator("#meter")).to_contain_text("60 tokens in, 30 out")

    go(page, "Trajectory")
    page.get_by_label("Filter by source").select_option("tool")
    expect(page.locator(".row")).to_have_count(3)
    page.locator(".row").nth(1).click()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".beside pre")).to_have_text(["8", "Unicode 码点数:8"])
    page.reload()
    expect(page.locator(".beside pre")).to_have_text(["8", "Unicode 码点数:8"])
    page.locator("#timeline .model").first.click()
    expect(page.locator("#schema-get_city_weather .owner")).to_have_text("weather")


def test_approvals(open_ui, model, tmp_path):
    (rules := tmp_path / "rules.yml").write_text("- {id: permissions, config: {ask: [greet]}}")
    model.script.extend([call("greet", name="Ada"), call("greet", name="Bo"), "Done."])
    page = open_ui(GREET, rules)
    say(page, "Greet them.")
    expect(page.locator(".approval > pre")).to_contain_text('"name": "Ada"')
    expect(page.locator("#sessions")).to_contain_text("Waiting")
    press(page, "Allow once")
    expect(page.locator(".approval > pre")).to_contain_text('"name": "Bo"')
    page.get_by_label("Reason for rejecting").fill("Bo is asleep.")
    page.keyboard.press("Enter")
    expect(page.locator(".reply")).to_have_text("Done.")
    allowed, rejected = model.requests[-1].tool_results
    assert allowed == "Hello, Ada!" and "Bo is asleep." in rejected
    page.locator(".tool.denied").get_by_role("link", name="Inspect").click()
    expect(page.locator(".decisions")).to_contain_text(re.compile("permissions.*ask.*user.*deny", re.S))


def test_the_workspace_tools_cards_and_approvals(open_ui, model, tmp_path, tmp_path_factory):
    (tmp_path / "cart.py").write_text("total = int(1.9)\n")
    outside = tmp_path_factory.mktemp("outside") / "note.txt"
    command = r"printf '\033[31mred\033[0m'; exit 3"
    model.script.extend(
        [
            call("read", file_path="cart.py"),
            call("edit", file_path="cart.py", old_string="int", new_string="round"),
            call("bash", command=command, unsandboxed=True),
            call("write", file_path=str(outside), content="one\n"),
            call("write", file_path=str(outside), content="two\n"),
            "Done.",
        ]
    )
    page = open_ui()
    say(page, "Fix it.")
    expect(page.locator(".approval > .terminal")).to_have_text(command)
    press(page, "Allow once")
    expect(page.locator(".approval .path")).to_have_text(str(outside))
    expect(page.locator(".approval .diff .added")).to_have_text("+one")
    assert not outside.exists()
    press(page, "Allow for the session")
    expect(page.locator(".reply")).to_have_text("Done.")
    assert outside.read_text() == "two\n"
    read, edit, bash, *_ = page.locator(".tool").all()
    expect(read.locator(".subject")).to_have_text("cart.py")
    read.locator("summary").click()
    expect(read.locator(".listing pre")).to_have_text(["1", "total = int(1.9)"])
    expect(edit.locator(".added")).to_have_text("+total = round(1.9)")
    expect(bash.get_by_role("img", name="failed")).to_be_visible()
    expect(bash.locator(".terminal")).to_have_text(f"{command} red exit status 3")


def test_questions_and_the_way_to_a_subagent(open_ui, model):
    model.script.extend(
        [
            call("ask_user", question="Which city?", options=["Oslo", "Lima"]),
            call("subagent", prompt="Find the date."),
            call("ask_user", question="Which day?"),
            lambda request: f"It is {request.tool_results[-1]}.",
            "Booked.",
        ]
    )
    page = open_ui()
    say(page, "Book a trip.")
    press(page, "Lima")
    expect(page.get_by_role("heading", name="Which day?")).to_be_visible()
    page.get_by_label("Your answer").fill("Friday")
    page.keyboard.press("Enter")
    expect(page.locator(".reply")).to_have_text("Booked.")
    assert model.requests[-1].tool_results == ["Lima", "It is Friday."]
    go(page, "Inspect subagent")
    go(page, "Open the subagent's trajectory")
    expect(page.locator(".row.tool-result")).to_contain_text("Friday")
    go(page, "Parent session")
    expect(page.locator("#sessions a")).to_have_text(["Book a trip."])


def test_a_tool_that_raises_is_found_fixed_and_run_again(open_ui, model, tmp_path):
    source = shutil.copy(EXAMPLES / "greet/greet.py", tmp_path / "greet.py")
    good = source.read_text()
    source.write_text(good.replace("{name}!", "{name.titel()}!"))
    model.script.extend([call("greet", name="\nAda"), "It broke."])
    page = open_ui(shutil.copy(GREET, tmp_path))
    say(page, "Greet Ada.")
    expect(page.locator(".tool.failed .raised")).to_contain_text(re.compile(r"greet\.py:\d+: .*titel"))
    go(page, "Inspect greet")
    expect(page.locator("#inspector")).to_contain_text(re.compile(r"Where it raised.*greet\.py:\d+", re.S))
    go(page, "Edit and run again")
    expect(page.get_by_label("name")).to_have_value("\nAda")
    page.get_by_label("name").press("Control+Enter")
    expect(page.locator("#result")).to_contain_text("Where it raised")
    source.write_text(good)
    expect(page.locator("#toasts")).to_contain_text("eloaded")
    press(page, "Run")
    expect(page.locator("#result .beside pre").last).to_have_text("Hello, Ada!")


def test_a_reply_streams_as_markdown_after_its_folded_reasoning(open_ui, model):
    first, second = Hold(), Hold()
    pieces = ["# Plan\n\nOne.\n\n```py\nimport ", first, "os\n```\n\n- a\n", second]
    model.script.append(Reply(pieces, reasoning="Let me <think>."))
    page = open_ui()
    say(page, "Plan it.")
    expect(page.locator("#draft .t-kn")).to_have_text("import")
    page.locator("#draft summary").click()
    first.release()
    blocks = ["ReasoningLet me <think>.", "Plan", "One.", "Copyimport os", "a"]
    expect(page.locator("#draft > :not(.dot, .silence)")).to_have_text(blocks)
    expect(page.locator("#draft .thinking p")).to_be_visible()
    second.release()
    expect(page.locator(".reply > *")).to_have_text(blocks)
    expect(page.locator("#draft > *")).to_have_count(0)


def test_a_reload_a_second_tab_steering_queueing_and_a_stop(open_ui, model):
    first, second = Hold(), Hold()
    model.script.extend([Reply(["One ", first, "two."]), Reply(["Un ", second])])
    page = open_ui()
    say(page, "Count.")
    expect(page.locator("#draft")).to_have_text("One")
    page.reload()
    other = page.context.new_page()
    other.goto(page.url)
    say(page, "In French.")
    say(page, "Then in German.", "Alt+Enter")
    expect(other.locator(".queued .said")).to_have_text(["In French.", "Then in German."])
    first.release()
    for tab in (page, other):
        expect(tab.locator("#draft")).to_have_text("Un")
    press(page, "Stop")
    for tab in (page, other):
        expect(tab.locator("#transcript > *")).to_have_text(
            ["Count.", "One two.", "In French.", "Un The reply was cut short.", "Stopped."]
        )
        expect(tab.locator("#draft")).to_be_empty()
        idle(tab)
    expect(page.locator("#message")).to_have_value("Then in German.")


def test_a_lost_connection_resumes(open_ui, model):
    hold = Hold()
    model.script.extend([Reply(["Asking. ", hold], [call("greet", name="Ada")]), "Done."])
    page = open_ui(GREET)
    say(page, "Go.")
    expect(page.locator("#draft")).to_have_text("Asking.")
    page.route("**/*", lambda route: route.abort())
    page.evaluate("import('/static/live.js').then((live) => live.connect())")
    expect(page.locator("#offline")).to_contain_text("The connection is lost")
    hold.release()
    bearer = {"authorization": f"Bearer {page.evaluate('localStorage.token')}"}
    while (
        page.request.get(page.url.replace("/sessions", "/api/sessions"), headers=bearer).json()["state"]
        != "idle"
    ):
        page.wait_for_timeout(50)
    page.unroute("**/*")
    expect(page.locator("#transcript > *")).to_contain_text(["Go.", "Asking.", "Hello, Ada!", "Done."])
    expect(page.locator("#transcript > :not(.turn)")).to_have_count(4)
    expect(page.locator("#offline")).to_be_hidden()


def test_enter_during_composition_sends_nothing_and_commands_reach_no_model(open_ui, model):
    model.script.append("好。")
    page = open_ui()
    ready(page)
    page.locator("#message").fill("/model compatible/y")
    page.keyboard.press("Enter")
    expect(page.locator("#output")).to_have_text("The model is now compatible/y.")
    page.keyboard.type("/pl")
    for key in ("ArrowUp", "Enter", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#output")).to_contain_text(re.compile(r"agent-loop +active"))
    keyboard = page.context.new_cdp_session(page)
    keyboard.send("Input.imeSetComposition", {"text": "beijing", "selectionStart": 7, "selectionEnd": 7})
    keyboard.send(
        "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13}
    )
    keyboard.send("Input.insertText", {"text": "北京"})
    expect(page.locator("#message")).to_have_value("北京")
    page.keyboard.press("Enter")
    expect(page.locator("#transcript > *")).to_have_text(["北京", "好。"])
    assert [(request.body["model"], request.user_texts) for request in model.requests] == [("y", ["北京"])]


def test_a_hot_reload_a_broken_edit_and_the_plugins_controls(open_ui, tmp_path, home):
    source = shutil.copy(EXAMPLES / "greet/configurable.py", tmp_path / "greet.py")
    page = open_ui(shutil.copy(GREET, tmp_path))

    def greeting():
        page.goto("/tools/greet")
        ready(page)
        page.get_by_label("name").fill("Ada")
        press(page, "Run")
        return expect(page.locator("#result .beside pre").last)

    def plugin():
        page.goto("/plugins/greet")
        ready(page)

    greeting().to_have_text("Hello, Ada!")
    plugin()
    good = source.read_text().replace("{name}!", "{name}?")
    source.write_text("def apply(:\n")
    expect(page.locator("#failure")).to_contain_text("SyntaxError")
    greeting().to_have_text("Hello, Ada!")
    plugin()
    source.write_text(good)
    expect(page.locator("#failure")).to_have_text("")
    page.get_by_label("Config").fill("greeting: Ahoy")
    with page.expect_navigation():
        press(page, "Save config")
    greeting().to_have_text("Ahoy, Ada?")
    plugin()
    press(page, "Disable")
    expect(page.locator("#plugin-greet")).to_contain_text("disabled")
    saved = (home / "patch.yml").read_text()
    assert saved.startswith("# Mine.\n") and "greeting: Ahoy" in saved and "disabled: true\n" in saved
    press(page, "Enable")
    expect(page.locator("#detail .badge")).to_have_text("active")


def test_a_first_run_adds_a_provider(open_ui, model):
    key = "sk-test-0123456789"
    model.script.extend(["OK", "Hello."])
    page = open_ui(with_model=False)
    expect(page.get_by_role("heading", name="Set up a model to begin")).to_be_visible()
    ready(page)
    page.get_by_text("Add a provider").click()
    for label, text in {"Name": "gateway", "Base URL": model.url, "API key": key, "Model": "big"}.items():
        page.get_by_role("form", name="New provider").get_by_label(label).fill(text)
    press(page, "Add")
    expect(page.get_by_role("heading", name="New sessions use gateway/big")).to_be_visible()
    ready(page)
    press(page, "Save and test")
    expect(page.locator("#toasts")).to_contain_text("gateway/big answered in")
    assert key not in page.content()
    go(page, "Start a session")
    say(page, "Hi.")
    expect(page.locator(".reply")).to_have_text("Hello.")
    assert [request.headers["authorization"] for request in model.requests] == [f"Bearer {key}"] * 2


def test_managing_sessions_at_phone_width(open_ui, model):
    model.script.append("Paris, " + "very" * 100)
    page = open_ui()
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "The capital of France?")
    expect(page.locator(".reply")).to_contain_text("Paris")
    assert page.locator("#scroller").evaluate("(it) => it.scrollWidth <= innerWidth")
    press(page, "Session actions")
    press(page, "Rename")
    page.get_by_label("Title").fill("Capitals")
    page.keyboard.press("Enter")
    expect(page).to_have_title("Capitals · Snaffle")
    press(page, "Session actions")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export as Markdown").click()
    assert "Paris" in download.value.path().read_text()
    press(page, "Session actions")
    with page.expect_navigation():
        press(page, "Fork")
    ready(page)
    press(page, "Session actions")
    press(page, "Delete")
    with page.expect_navigation():
        press(page, "Delete for good")
    ready(page)
    press(page, "Open the sidebar")
    expect(page.locator("#sessions a")).to_have_text(["Capitals"])
    page.get_by_label("Search sessions").fill("paris")
    expect(page.locator("#sessions small")).to_contain_text("Paris")


def test_every_view_labels_its_controls_and_fits_a_phone(open_ui, model):
    model.script.extend([call("greet", name="Ada"), call("bash", command="true", unsandboxed=True)])
    page = open_ui(GREET)
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "Go.")
    expect(page.locator(".approval")).to_be_visible()
    chat, settings = page.url, ("/plugins/providers", "/tools/grep", "/settings/models?provider=ollama")
    for address in ("/", chat, f"{chat}/trajectory", f"{chat}/trajectory?event=7", "/plugins", *settings):
        page.goto(address)
        ready(page)
        controls = re.findall(
            r"- '?(button|link|textbox|searchbox|combobox|spinbutton)( \")?",
            page.locator("body").aria_snapshot(),
        )
        assert controls and all(named for _, named in controls), address
        assert page.locator("main").evaluate("(it) => it.scrollWidth <= innerWidth"), address


def test_a_long_session_is_shown_a_part_at_a_time(open_ui, model):
    model.script.extend([[call("greet", name=f"N{number}") for number in range(200)], "Done."])
    page = open_ui(GREET)
    say(page, "Greet them all.")
    expect(page.locator(".reply")).to_have_text("Done.")
    page.reload()
    assert page.locator(".tool").count() < 200
    page.wait_for_function("() => (scroller.scrollTop = 0) || !document.querySelector('[data-earlier]')")
    expect(page.locator(".tool.done pre")).to_have_text([f"Hello, N{number}!" for number in range(200)])
    go(page, "Trajectory")
    assert page.locator(".row").count() < 400
    page.locator("#rows-scroller").evaluate("(it) => (it.scrollTop = it.scrollHeight)")
    expect(page.locator(".row.turn-end")).to_be_in_viewport()
