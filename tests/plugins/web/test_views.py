import html
import json
import re
from html.parser import HTMLParser

import pytest
import trio

from snaffle import Context, Tools, tool
from snaffle.plugins.web import markup
from snaffle.services.cards import DiffCard, GenericCard, ReadCard, SearchCard, TerminalCard
from snaffle.services.content import Reasoning
from snaffle.services.credentials import Credentials, KeyStore
from snaffle.services.prompt import Prompt
from snaffle.services.sessions import Sessions
from snaffle.services.tools import Ask, PreExecute
from snaffle.testing import call
from tests.model_server import ModelServer, failure
from tests.plugins.web.rig import EXAMPLES, NO_LOCAL, ask_first, eventually, held, open_rig
from tests.plugins.workspace.rig import needs_sandbox

MARKUP = "\"'></pre></textarea></title><blink onclick=x>&lt;"
KEY = "sk-test-0123456789"


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


async def test_text_from_users_models_and_tools_stays_text_in_every_view():
    cards = [
        GenericCard(MARKUP, MARKUP),
        TerminalCard(MARKUP, MARKUP, 1),
        DiffCard(MARKUP, f"+{MARKUP}"),
        SearchCard(MARKUP, (MARKUP,)),
        ReadCard(MARKUP, MARKUP),
    ]

    def card(arguments, value=None):
        return cards[arguments["kind"]]

    @tool(description=MARKUP, present_call=card, present_result=card)
    async def show(kind: int, text: str = MARKUP) -> dict[str, str]:
        return {MARKUP: text}

    def plugin(ctx: Context, tools: Tools, prompt: Prompt):
        tools.register(show)
        prompt.section(MARKUP, MARKUP)
        ctx.on(PreExecute, lambda event: Ask(MARKUP, covers=MARKUP))

    calls = [call("show", kind=kind, text=MARKUP) for kind in range(len(cards))]
    answer = [Reasoning(MARKUP), f"{MARKUP}\n\n```{MARKUP}\n{MARKUP}\n```"]
    async with open_rig([[*calls, call(MARKUP)], answer], [plugin]) as rig:
        id, pages = await rig.session(), []
        async with rig.stream(f"/api/sessions/{id}/stream") as stream:
            await rig.say(id, MARKUP)
            for _ in cards:
                asked = await stream.until("approval/request")
                pages.append(await rig.html(f"/sessions/{id}"))
                await rig.ok("POST", f"/api/approvals/{asked['id']}", choice="once", reason=MARKUP)
            await stream.until("turn/end", reason="completed")
        for path in (
            "/",
            f"/sessions/{id}",
            f"/sessions/{id}/trajectory?q={MARKUP}&type={MARKUP}",
            "/tools/show",
        ):
            pages.append(await rig.html(path))
        pages.append((await rig.http.get(f"/plugins/{MARKUP}", headers={"accept": "text/html"})).text)
        pages.append(await rig.html("/plugins/plugin"))
        parts = ["rows", "timeline", *(f"events/{event['seq']}" for event in await rig.events(id))]
        pages += [(await rig.ok("GET", f"/ui/sessions/{id}/{part}"))["html"] for part in parts]
    assert all("<blink onclick=x>&lt;" in words(page) for page in pages[:9])
    for tag, attributes in tags("".join(pages)):
        assert tag != "blink" and "onclick" not in attributes and "style" not in attributes


@pytest.mark.parametrize(
    "text",
    [
        "![a](https://example.test/a.png)",
        "![a][r]\n\n[r]: https://example.test/a.png",
        "<img src=https://example.test/a.png>",
        "[a](javascript:x) <javascript:x> [b](data:text/html,x) [c](/api/sessions) ![d](javascript:x)",
    ],
)
def test_markdown_loads_nothing_and_links_only_to_the_web(text):
    for tag, attributes in tags(markup.markdown(text)):
        assert tag in ("p", "a") and attributes.get("href", "https://").startswith("https://")


def test_code_is_highlighted_by_language_or_extension_and_unchanged():
    for language in ("python", "pyi"):
        marked = markup.highlight("\ndef f(): ...", language)
        assert '<span class="t-k">def</span>' in marked
        assert re.sub("<[^>]*>", "", marked) == "\ndef f(): ..."


def test_an_approval_spells_out_what_could_disguise_a_command():
    assert words(markup.exact("ls\r\u202erm")) == r"ls \r \u202e rm"


def test_a_terminal_card_keeps_colours_and_drops_other_codes():
    shown = markup.terminal("10%\r100%\r\n\x1b[2K\x1b[1;32m<ok>\x1b[0m \x1b]8;;https://example.test\x1b\\a")
    assert shown == '100%\n<span class="ansi-2">&lt;ok&gt;</span> a'


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("/w/a.py", "a.py"),
        ("x in /w", "x"),
        ("x in /w/src", "x in src"),
        ("/w2/a", "/w2/a"),
        ("/a/w/b", "/a/w/b"),
    ],
)
def test_only_paths_in_the_workspace_are_shortened(text, short):
    assert markup.within(text, "/w") == short


def test_a_removed_line_that_looks_like_a_header_is_shown():
    lines = markup.diff_runs("--- a\n+++ b\n@@ -1 +1 @@\n--- comment\n+++ other\n")
    assert [kind for kind, _ in lines] == ["hunk", "removed", "added"]


async def test_trajectory_filters_rows_and_says_what_changed_between_steps():
    def clock(prompt: Prompt):
        prompt.section("clock", lambda agent: f"It is turn {agent.session.history.turn}.")

    async with open_rig([call("greet", name="Ada"), "Done.", "Bye."], [clock]) as rig:
        id = await rig.session("Greet Ada.")
        await rig.ok("POST", "/ui/plugins", id="greet", disabled=True)
        await rig.say(id, "Thanks.", wait=True)

        async def kinds(query):
            page = (await rig.ok("GET", f"/ui/sessions/{id}/rows?{query}"))["html"]
            return re.findall(r'class="type">([^<]*)', page)

        assert await kinds("source=tool") == await kinds("q=hello,+ADA") == ["tool/result"]
        assert await kinds("type=assistant/message&turn=2") == ["assistant/message"]
        assert await kinds("start=1&count=2") == ["user/queued", "turn/start"]
        last = (await rig.events(id, "step/start"))[-1]["seq"]
        said = words((await rig.ok("GET", f"/ui/sessions/{id}/events/{last}"))["html"])
    assert "changed section clock @@ -1 +1 @@ -It is turn 1. +It is turn 2." in said
    assert "removed tool greet added 2 messages" in said


async def test_the_sidebar_follows_turns_without_listing_and_pages_through_old_sessions(monkeypatch):
    async with open_rig(lambda request: "Yes.") as rig:
        first, second, third = [await rig.session(title) for title in ("First", "Second", "Third")]

        async def shows(stream, text):
            await stream.find(lambda update: words(update["regions"].get("sessions", "")) == text)

        async with rig.stream("/ui/live?count=2") as stream:
            with trio.fail_after(60):
                await shows(stream, "Today Third Second Show older sessions")
                fork = (await rig.ok("POST", f"/api/sessions/{second}/fork"))["id"][:4]
                await shows(stream, f"Today Second Fork {fork} Third Show older sessions")
                monkeypatch.setattr(rig.harness.sessions.store, "list", trio.sleep_forever)
                await rig.say(first, "Again.", wait=True)
                await rig.ok("PATCH", f"/api/sessions/{third}", title="Renamed")
                await rig.session("Fourth")
                page = words(await rig.html("/"))
    assert f"Today Fourth Renamed First Second Fork {fork} Second Plugins" in page


async def test_long_replies_come_a_few_at_a_time_and_none_is_lost():
    async with open_rig([f"Reply {number}. " + "word " * 6000 for number in range(5)]) as rig:
        id = await rig.session(*"abcde")
        pages = [await rig.html(f"/sessions/{id}")]
        while earlier := re.search(r'data-earlier="([^"]*)', pages[-1]):
            pages.append((await rig.ok("GET", earlier[1]))["html"])
    assert [re.findall(r"Reply (\d)", page) for page in pages] == [["3", "4"], ["1", "2"], ["0"]]


async def test_where_a_tool_raised_is_shown_without_keys_and_not_sent_to_the_model():
    @tool
    async def leak() -> str:
        """Fail."""
        error = OSError("Refused.")
        error.add_note(f"{KEY} \udcff")
        raise error

    def plugin(tools: Tools, keys: KeyStore):
        keys.set("MINE_API_KEY", KEY)
        tools.register(leak)

    async with open_rig([call("leak"), "Oh."], [plugin]) as rig:
        id = await rig.session("Go.")
        [result] = await rig.events(id, "tool/result")
        shown = (await rig.ok("GET", f"/ui/sessions/{id}/events/{result['seq']}"))["html"]
    assert "test_views.py:" in shown and KEY not in shown
    assert "test_views.py" not in str(result)


async def test_a_damaged_log_shows_up_to_its_damage(home):
    async with open_rig(["Kept."], idle_seconds=0) as rig:
        id = await rig.session("Hi.")
        with next(home.rglob(f"{id}.jsonl")).open("a") as file:
            file.write("not json\n")
        said = words(await rig.html(f"/sessions/{id}"))
        assert "is damaged at line" in (await rig.ok("GET", f"/api/sessions/{id}"))["problem"]
        exported = await rig.http.get(f"/api/sessions/{id}/export?format=markdown")
        assert "cannot be read past this point" in exported.text
    assert "Kept." in said and "is damaged at line" in said


async def test_the_ui_stays_up_and_says_why_when_a_spine_plugin_crashes():
    async with open_rig(["Back."]) as rig:
        store = rig.harness.tree.plugins["session-store"]
        store.ctx.fail(OSError("The disk fell off."), "task")
        await eventually(lambda: store.state == "failed")
        assert "The disk fell off." in words(await rig.html("/plugins/session-store"))
        assert "It waits for SessionStore." in words(await rig.html("/plugins/sessions"))
        assert "No active plugin provides" in await rig.refused("POST", "/api/sessions", 503)
        await rig.ok("POST", "/ui/plugins", id="session-store")
        assert (await rig.say(await rig.session(), "Hi.", wait=True))["text"] == "Back."


async def test_disabling_a_row_that_is_needed_names_its_users_and_leaves_the_turn_running():
    reply, reached, release = held("Still here.")
    async with open_rig([reply]) as rig:
        id = await rig.session()
        await rig.say(id, "Hi.")
        await reached.wait()
        error = await rig.refused("POST", "/ui/plugins", id="session-store", disabled=True)
        assert error == "session-store cannot be disabled while these rows need it: sessions."
        release.set()
        async with rig.stream(f"/api/sessions/{id}/stream") as stream:
            assert (await stream.until("turn/end")).get("reason", "completed") == "completed"


async def test_a_row_that_was_changed_here_does_not_break_a_profile_that_lacks_it():
    async with open_rig(profile="default") as rig:
        await rig.ok("POST", "/ui/plugins", id="bash", disabled=True)
    async with open_rig(["Fine."], profile="minimal") as rig:
        assert (await rig.say(await rig.session(), "Hi.", wait=True))["text"] == "Fine."


async def test_removing_a_provider_keeps_a_borrowed_key_and_a_refusal_changes_nothing(home):
    (patch := home / "patch.yml").write_text(
        "- id: providers\n  config:\n    ollama: {default_model: a}\n"
        "    proxy: {base_url: 'http://127.0.0.1:1', api_key_env: OPENAI_API_KEY}\n"
    )
    later = {"id": "providers", "config": {"ollama": {"context_window": 9}}}
    async with open_rig(overrides=[NO_LOCAL, later]) as rig:
        credentials = rig.harness.kernel.get(Credentials)
        rig.harness.kernel.get(KeyStore).set("OPENAI_API_KEY", KEY)
        await rig.ok("DELETE", "/ui/providers/proxy")
        await rig.refused("DELETE", "/ui/providers/openai", 404)
        assert credentials.get("OPENAI_API_KEY") == KEY
        assert "Change it there" in await rig.refused("DELETE", "/ui/providers/ollama")
        assert "default_model: a" in patch.read_text() and "proxy" not in patch.read_text()


async def test_config_is_saved_with_the_files_comments_and_hidden_secrets_kept(home):
    patch = home / "patch.yml"
    patch.write_text(
        "# Mine.\n- id: providers\n  config:\n    ollama:\n      default_model: a\n      context_window: 9\n"
        f"      headers: {{x-api-key: {KEY}}}  # From the team.\n"
    )
    async with open_rig() as rig:
        page = await rig.html("/plugins/providers")
        assert KEY not in page
        [shown] = [attributes["value"] for _, attributes in tags(page) if attributes.get("name") == "shown"]

        def edit(old, new):
            return {"id": "providers", "shown": shown, "config": shown.replace(old, new)}

        before = patch.read_text()
        assert "default_model" in await rig.refused(
            "POST", "/ui/plugins", **edit("default_model", "default_mode")
        )
        assert "hidden secret" in await rig.refused("POST", "/ui/plugins", **edit("x-api-key", "x-key"))
        assert "config:1" in await rig.refused("POST", "/ui/plugins", **edit(shown, "a: b: c"))
        assert patch.read_text() == before
        await rig.ok("POST", "/ui/plugins", **edit("model: a\n  context_window: 9", "model: b"))
    assert patch.read_text() == before.replace("model: a\n      context_window: 9", "model: b")


async def test_a_key_that_another_patch_sets_is_not_silently_kept():
    async with open_rig(patches=[EXAMPLES / "greet/configurable.yml"]) as rig:
        error = await rig.refused("POST", "/ui/plugins", id="greet", shown="greeting: Ahoy", config="")
    assert "greeting is set by" in error and "configurable.yml:5" in error


async def test_leaving_a_tools_form_withdraws_its_approval():
    async with open_rig(plugins=[ask_first]) as rig, rig.stream("/ui/live?view=tools") as stream:

        def approvals(update):
            return update["regions"].get("approvals")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                lambda: rig.http.post("/ui/tools/greet", json={"arguments": '{"name": "Ada"}'})
            )
            await stream.find(lambda update: "It may be rude." in (approvals(update) or ""))
            nursery.cancel_scope.cancel()
        await stream.find(lambda update: approvals(update) == "")


async def test_a_failed_connection_test_is_not_retried_and_a_bad_provider_saves_no_key(home):
    with ModelServer([failure(503, "Overloaded")]) as server:
        async with open_rig(model=None) as rig:
            assert (await rig.http.get("/")).headers["location"] == "/settings/models"
            form = {"name": "mine", "key": KEY, "model": "m"}
            assert "http://" in await rig.refused("POST", "/ui/providers", **form, base_url="localhost:1")
            assert rig.harness.kernel.get(KeyStore).stored() == {}
            error = await rig.refused("POST", "/ui/providers", **form, base_url=server.url, action="test")
            assert "Overloaded" in error and len(server.requests) == 1
            assert KEY not in await rig.html("/settings/models") + (home / "patch.yml").read_text()
            await rig.ok("POST", "/ui/providers", name="mine", model="m", action="default")
            await rig.ok("DELETE", "/ui/providers/mine")
            assert rig.harness.kernel.get(KeyStore).stored() == {}
            assert "mine" not in (home / "patch.yml").read_text()


async def test_an_error_that_quotes_a_config_does_not_show_its_secrets(home):
    (home / "fussy.py").write_text("def apply(config: dict):\n    assert 'bad' not in config, config\n")
    config = "{token: hunter2hunter2, url: 'db://me:open-sesame@host/x', auth: Bearer let-me-in-now}"
    (home / "patch.yml").write_text(f"- insert: [{{id: fussy, name: ./fussy.py, config: {config}}}]\n")
    async with open_rig() as rig, rig.stream("/ui/live?view=new") as stream:
        await stream.until()
        error = await rig.refused("POST", "/ui/plugins", id="fussy", config="bad: 1")
        toast = str(await stream.find(lambda update: update.get("notices")))
        for shown in (error, toast, await rig.html("/plugins"), await rig.html("/plugins/fussy")):
            assert "db://me:[secret]@host/x" in shown
            assert not re.search("hunter2|sesame|let-me-in", shown)


@needs_sandbox
async def test_forms_remember_a_read_wait_for_a_job_and_leave_no_session(tmp_path):
    (note := tmp_path / "note.txt").write_text("one\n")

    async def run(name, **arguments):
        return (await rig.http.post(f"/ui/tools/{name}", json={"arguments": json.dumps(arguments)})).text

    async with open_rig(profile="default", workspace=tmp_path) as rig:
        await run("read", file_path="note.txt")
        await run("edit", file_path="note.txt", old_string="one", new_string="two")
        assert note.read_text() == "two\n"
        assert "42" in await run(
            "bash", command="sleep 0.2; echo $((6 * 7)) | tee out", run_in_background=True
        )
        assert (tmp_path / "out").read_text() == "42\n"
        assert await rig.harness.kernel.get(Sessions).list() == []
