"""`snaffle chat`, in a pseudo-terminal whose screen a terminal emulator keeps."""

import json
import os
import pty
import re
import select
import signal
import sys
import termios
import time
from contextlib import contextmanager

import pyte
import pytest

from tests import forks
from tests.e2e.test_run import plugin
from tests.e2e.test_tool_commands import TAKE_TERMINAL
from tests.model_server import Hold, ModelServer, Reply, call, failure
from tests.plugins.workspace.rig import needs_sandbox

ROWS, COLUMNS = 24, 100
UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"
ESC, DOWN = "\x1b", "\x1b[B"
STATUS = r"\n(compatible/)?[xy] [^\n]*\Z"
EMPTY_PROMPT = rf"> / for commands[^\n]*{STATUS}"


class Terminal:
    def __init__(self, fd, process, columns=COLUMNS):
        self.fd, self.process, self.raw = fd, process, b""
        self.screen = pyte.HistoryScreen(columns, ROWS, history=10_000)
        self.screen.write_process_input = lambda reply: os.write(fd, reply.encode())
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        above = ["".join(row[x].data for x in range(self.screen.columns)) for row in self.screen.history.top]
        return "\n".join(line.rstrip() for line in [*above, *self.screen.display]).strip()

    def type(self, keys):
        data = keys.encode()
        while data:
            data = data[os.write(self.fd, data[:1000]) :]
            self._read(0)

    def until(self, condition):
        deadline = time.monotonic() + 90
        while not (condition() if callable(condition) else re.search(condition, self.text, re.DOTALL)):
            assert time.monotonic() < deadline, f"Waited for {condition} on:\n{self.text}"
            self._read(0.05)

    def send(self, keys, answer):
        """Type a message, and wait for the answer and then the next prompt."""
        self.type(keys + "\r")
        self.until(f"{answer}.*{EMPTY_PROMPT}")

    def status(self):
        self.until(lambda: self.process.poll() is not None)
        self._read(0)
        return self.process.returncode

    def assert_left_in_order(self):
        wanted = termios.ECHO | termios.ICANON | termios.ISIG
        assert termios.tcgetattr(self.fd)[3] & wanted == wanted
        assert not self.screen.cursor.hidden
        assert self.raw.rfind(b"\x1b[?2004l") > self.raw.rfind(b"\x1b[?2004h")

    def _read(self, timeout):
        while select.select([self.fd], [], [], timeout)[0]:
            self.raw += (data := os.read(self.fd, 65536))
            self._stream.feed(data)
            timeout = 0


@pytest.fixture
def chat(tmp_path):
    @contextmanager
    def start(server, *arguments, command="chat", ready=EMPTY_PROMPT, term="xterm", columns=COLUMNS):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(ours, (ROWS, columns))
        argv = [sys.executable, "-c", TAKE_TERMINAL, command, *arguments]
        argv += ["--model", "compatible/x", "--base-url", server.url]
        env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with forks.Popen(
            argv, cwd=tmp_path, env=env | {"TERM": term}, start_new_session=True, **streams
        ) as process:
            try:
                (terminal := Terminal(ours, process, columns)).until(ready)
                yield terminal
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)

    return start


def counting(request):
    return f"Answer {len(request.user_texts)}."


def test_lines_pastes_and_history_that_outlives_the_program(chat, home):
    pasted = "第一\r\tindented\r/help\r" + "long line\r" * 500 + "end"
    with ModelServer(counting) as server:
        with chat(server) as tty:
            tty.send(f"\r\x1b[200~{pasted}\x1b[201~", "Answer 1")
            tty.send(f"dropped{CTRL_C}one{ALT_ENTER}two\\\rthree", "Answer 2")
            tty.type(CTRL_D)
            assert tty.status() == 0
            tty.assert_left_in_order()
            assert "To go on: snaffle chat --session " in tty.text
        with chat(server, "--continue") as tty:
            assert re.search("> one two three\n\nAnswer 2", tty.text)
            tty.type(UP)
            tty.until(r"> one\n  two\n  three" + STATUS)
            tty.send("", "Answer 3")
    assert server.requests[-1].user_texts == [pasted.replace("\r", "\n"), *["one\ntwo\nthree"] * 2]
    assert (home / "chat-history").stat().st_mode & 0o777 == 0o600


@pytest.mark.usefixtures("no_forks")
def test_markdown_shows_as_it_streams_and_ends_up_on_screen_once(chat):
    code = [f"line_{number} = {number}\n" for number in range(3 * ROWS)]
    pieces = [
        "# Title\n\nSome **bold** te",
        first := Hold(),
        "xt.\n\n```py\n",
        *code,
        second := Hold(),
        "```",
    ]
    with ModelServer([Reply(pieces)]) as server, chat(server) as tty:
        tty.type("Go.\r")
        tty.until("Some bold te\n")
        row = next(number for number, line in enumerate(tty.screen.display) if line.startswith("Some"))
        assert [tty.screen.buffer[row][column].bold for column in (0, 5)] == [False, True]
        first.release()
        tty.until(code[-1])
        second.release()
        tty.until(EMPTY_PROMPT)
        assert f"> Go.\n\nTitle\n\nSome bold text.\n\n{''.join(code)}\n> " in tty.text


def test_ctrl_c_stops_the_turn_and_an_unsent_message_outlasts_its_turn(chat):
    script = [Reply(["Half of", Hold()]), call("ask_user", question="Which?")]
    script += [Reply(["Wait.", hold := Hold()]), "Read it."]
    with ModelServer(script) as server, chat(server) as tty:
        tty.type("Go.\r")
        tty.until("Half of")
        tty.type(CTRL_C * 2)
        tty.until(f"Half of\n.The reply was cut short..\nStopped.*{EMPTY_PROMPT}")
        tty.type("Ask.\r")
        tty.until("Answer:")
        tty.type(CTRL_C)
        tty.until(f"Which.*Stopped.*{EMPTY_PROMPT}")
        tty.type("Again.\r")
        tty.until("Wait.")
        tty.type("\x1b[200~ahead\rof time\x1b[201~")
        hold.release()
        tty.until(r"Wait.\n\n> ahead\n  of time" + STATUS)
        tty.send("", "Read it.")
    assert server.requests[1].messages[2]["content"] == "Half of"
    assert server.requests[-1].user_texts[-1] == "ahead\nof time"


def test_cards_approvals_and_questions(chat, tmp_path):
    (tmp_path / "calc.py").write_text("a - b\n")
    script = [
        call("todo_write", todos=[{"content": "Fix it", "status": "in_progress"}]),
        call("read", file_path="calc.py"),
        call("edit", file_path="calc.py", old_string="-", new_string="+"),
        call("bash", command="touch refused", unsandboxed=True),
        call("subagent", prompt="Run it."),
        call("bash", command="touch allowed", unsandboxed=True),
        "Ran it.",
        call("ask_user", question="Commit?", options=["Now", "Later"]),
        "Done.",
    ]
    with ModelServer(script) as server, chat(server) as tty:
        tty.type("Go.\r")
        tty.until(r"\nbash needs approval.*Allow\? \[[a-z/]+\]" + STATUS)
        tty.type("n Not that.\r")
        tty.until(r"A subagent's bash needs approval.*touch allowed.*Allow\? \[[a-z/]+\]" + STATUS)
        tty.type("y\r")
        tty.until(r"2  Later\nA number, or your own answer:" + STATUS)
        tty.send("2", "Done.")
        for shown in (
            "│ [>] Fix it\n",
            "│ -a - b\n  │ +a + b\n",
            "✗ Denied by user: Not that.",
            "← Ran it.\n",
        ):
            assert shown in tty.text
        assert "Esc stops" not in tty.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["allowed", "calc.py"]
    assert server.requests[-1].tool_results[-1] == "Later"


def test_run_puts_questions_to_the_terminal(chat):
    script = [*[call("ask_user", question="How many?", options=["2", "1"])] * 3, "Done."]
    with ModelServer(script) as server, chat(server, "Go.", command="run", ready="answer:") as tty:
        for number, keys in enumerate(["1\r", "三 or so\r", CTRL_D], 1):
            tty.until(lambda number=number: tty.text.count("own answer:") == number)
            tty.type(keys)
        assert tty.status() == 0
    assert server.requests[-1].tool_results == ["1", "三 or so", "The user gave no answer."]


def test_control_characters_never_reach_the_terminal(chat, tmp_path):
    nasty = "\x1b]0;TITLE\x07\x1b[3J\x9b\u202e\x08"
    (tmp_path / "file").write_text(nasty)
    markdown = (
        f"{nasty} &#x202e; &#12; <http://localhost/%1b%07> [a](b{nasty})\n\n```{nasty}\n{nasty}\n```\nEnd."
    )
    script = [
        [call("grep", pattern="TITLE"), call(nasty), call("todo_write", todos=[nasty])],
        call("ask_user", question=nasty, options=[nasty]),
        markdown,
        failure(400, nasty),
    ]
    with ModelServer(script) as server:
        with chat(server) as tty:
            tty.type("Go.\r")
            tty.until("own answer:")
            tty.send("1", "End.")
            tty.send("Fail.", "error:")
        with chat(server, "--continue") as again:
            assert "\\x1b]0;TITLE\\x07" in again.text
    assert not re.search("\x1b]|\x1b\\[3J|[\x07\x0c\x9b\u202e]", (tty.raw + again.raw).decode())


COMMAND = """
from snaffle.services.commands import Commands

def apply(commands: Commands):
    async def shout(agent, argument):
        return argument.upper()

    commands.register("shout", "Say it louder.", shout)
"""


def test_slash_commands(chat, tmp_path):
    with ModelServer(counting) as server, chat(server, *plugin(tmp_path, COMMAND)) as tty:
        tty.send("/help", "/compact .*/model .*/plugins .*/shout +Say it louder")
        tty.type("/sh")
        tty.until(r"> /sh\n +/shout +Say it louder")
        tty.type("\t")
        tty.until(r"> /shout")
        tty.send(" hey", "HEY")
        tty.send("/plugns", 'Did you mean "/plugins"')
        tty.send("/model compatible/y", "now compatible/y")
        tty.send("/etc/hosts is wrong", "Answer 1")
        tty.send("/new", "/new\nsession: ")
        tty.send("Afresh.", "Afresh.*Answer 1")
        tty.type("/exit\r")
        assert tty.status() == 0
    assert [request.body["model"] for request in server.requests] == ["y", "y"]


def test_reloads_show_above_the_prompt_and_the_session_outlives_them(chat, tmp_path):
    with ModelServer(counting) as server, chat(server, *plugin(tmp_path, COMMAND)) as tty:
        tty.send("One.", "Answer 1")
        tty.type("half")
        tty.until("> half")
        (tmp_path / "mine.py").write_text("def apply(:")
        tty.until(r"The change was not applied.*mine.py.*\n> half" + STATUS)
        (tmp_path / "patch.yml").write_text("- {id: prompt, config: {system: RELOADED}}")
        tty.until(r"Reloaded prompt.*\n> half" + STATUS)
        tty.send(" typed", "Answer 2")
    assert (server.requests[1].user_texts, server.requests[1].system[:8]) == (
        ["One.", "half typed"],
        "RELOADED",
    )


@pytest.mark.parametrize("busy", [False, True])
def test_sigterm_leaves_the_terminal_in_order(chat, busy):
    with ModelServer([Reply(["Half", Hold()])]) as server, chat(server) as tty:
        if busy:
            tty.type("Go.\r")
            tty.until("Half")
        tty.process.send_signal(signal.SIGTERM)
        assert tty.status() == 130
        tty.assert_left_in_order()
        assert "Traceback" not in tty.text


def test_ctrl_c_again_and_again_ends_a_program_that_a_plugin_blocks(chat, tmp_path):
    source = COMMAND.replace("return argument.upper()", "print('BLOCKING'); import time; time.sleep(999)")
    with ModelServer([]) as server, chat(server, *plugin(tmp_path, source)) as tty:
        tty.type("/shout\r")
        tty.until("BLOCKING")
        tty.until(lambda: tty.type(CTRL_C) or tty.process.poll() is not None)
        assert tty.status() == 130
        tty.assert_left_in_order()


def test_a_dumb_terminal_gets_plain_lines(chat):
    script = [Reply(["**Half", Hold()]), "Done."]
    with ModelServer(script) as server, chat(server, term="dumb", ready=r">\Z") as tty:
        tty.type("One.\r")
        tty.until(r"\*\*Half")
        tty.type(CTRL_C)
        tty.until(r"Stopped.*>\Z")
        tty.type(f"Two.\r{CTRL_D}")
        assert (tty.status(), "Done." in tty.text) == (0, True)


def test_each_piped_line_is_a_message_until_one_fails(snaffle):
    lines = "\ufeff一\r\n\r\n/model compatible/y\ntwo\nthree\nfour"
    with ModelServer(["**1**\x1b", "2", failure(400)]) as server:
        done = snaffle("chat", input=lines, server=server)
    assert (done.returncode, done.stdout) == (1, "**1**\\x1b\nThe model is now compatible/y.\n2\n")
    assert server.requests[-1].user_texts == ["一", "two", "three"]


def test_the_start_of_an_id_names_a_session_and_continue_skips_an_empty_one(snaffle):
    with ModelServer(counting) as server:
        first = snaffle("run", "--json", "One.", server=server)
        assert snaffle("chat", input="/help\n", server=server).returncode == 0
        assert snaffle("chat", "--continue", input="Two.", server=server).stdout == "Answer 2.\n"
        start = json.loads(first.stdout.splitlines()[0])["session"][:6]
        assert snaffle("chat", "--session", start, input="Three.", server=server).stdout == "Answer 3.\n"


def test_a_reply_that_breaks_off_stays_above_its_error(chat, tmp_path):
    (patch := tmp_path / "patch.yml").write_text("- {id: retry, disabled: true}")
    with ModelServer([Reply("Half", cut=True), "Whole."]) as server, chat(server, "--patch", patch) as tty:
        tty.send("Go.", "\nHalf\n.The reply was cut short..\nerror: ")
        tty.send("Again.", "Whole.")


def test_a_message_typed_during_a_turn_is_shown_and_overtakes_the_calls(chat, tmp_path):
    write = call("write", file_path="x.txt", content="x")
    script = [Reply("Writing it.", calls=[write], hold=(hold := Hold())), "As you wish."]
    with ModelServer(script) as server, chat(server, "Write x.txt.", ready="Writing it") as tty:
        tty.type("stop, do not write x.txt")
        tty.until("> stop, do not write x.txt" + STATUS)
        tty.type("\r")
        tty.until(r"↳ stop, do not write x.txt .next step.")
        tty.type("/cost\r")
        tty.until("Tokens +0 in")
        hold.release()
        tty.until(f"> stop, do not write x.txt\n\nAs you wish.*{EMPTY_PROMPT}")
    assert not (tmp_path / "x.txt").exists()
    assert server.requests[1].user_texts == ["Write x.txt.", "stop, do not write x.txt"]


def test_esc_stops_the_turn_and_hands_back_what_waited(chat):
    with ModelServer([Reply(["Half", Hold()])]) as server, chat(server, "Go.", ready="Half") as tty:
        tty.type(f"/clear\r一{ALT_ENTER}二")
        tty.until(r"↳ /clear .waits.*> 一\n  二")
        tty.type(ESC)
        tty.until(r"Stopped.\n\n> /clear\n  一\n  二" + STATUS)


@pytest.mark.parametrize(
    "asks, prompt, answer",
    [
        (call("bash", command="touch made", unsandboxed=True), r"Allow\? \S+", "n"),
        (call("ask_user", question="Which?"), "Answer:", "That one."),
    ],
)
def test_text_typed_ahead_never_answers_and_is_never_lost(chat, tmp_path, asks, prompt, answer):
    script = [Reply("Hm.", calls=[asks], hold=(hold := Hold())), "Done."]
    with ModelServer(script) as server, chat(server, "Go.", ready="Hm.") as tty:
        tty.type("y")
        tty.until("> y" + STATUS)
        hold.release()
        tty.until(f"{prompt}\nYour message is kept: y" + STATUS)
        tty.type(f"\r{answer}\r")
        tty.until("Done.\n\n> y" + STATUS)
    assert not (tmp_path / "made").exists()
    assert server.requests[1].tool_results[0].startswith("Denied by user" if answer == "n" else answer)


def test_the_status_line_has_the_context_and_the_cost_and_fits_a_narrow_screen(chat, tmp_path):
    prices = "- {id: budget, config: {prices: {compatible/x: {input: 10, output: 20}}}}"
    (patch := tmp_path / "patch.yml").write_text(prices)
    with ModelServer([Reply("你好" * 30, usage=(20_000, 1000))]) as server:
        with chat(server, "--patch", patch, "你好") as tty:
            tty.until(r"compatible/x · workspace-write · context 21k · \$0.22\Z")
            tty.send("/cost", r"Cost +\$0.22\nTokens +20,000 in")
        with chat(server, "--patch", patch, "--continue", columns=34) as tty:
            tty.until(r"\nx workspace-write 21k \$0.22\Z")
            assert tty.text.count("好") == 31
            tty.type("/mode read-only\r")
            tty.until(r"\nx read-only 21k \$0.22\Z")


def test_clear_and_the_picker_of_resume(chat):
    with ModelServer(counting) as server, chat(server) as tty:
        tty.send("/resume", "no other session")
        for topic in ("Apples", "梨子", "Plums"):
            tty.send(topic, f"{topic}\n\nAnswer 1")
            tty.send("/clear", f"{topic}.*session: ")
        tty.type("/resume\r")
        tty.until(r"> [^\n]*Plums.*梨子.*Apples")
        tty.type(ESC)
        tty.until(EMPTY_PROMPT)
        tty.type("/resume\r")
        tty.until("type to search")
        tty.type("pl")
        tty.until(r"search.: pl\n[^\n]*Plums[^\n]*\n[^\n]*Apples")
        tty.send(DOWN, r"/resume\nsession: \w+\n\n> Apples")
        tty.send("More.", "Answer 2")
    assert server.requests[-1].user_texts == ["Apples", "More."]


def test_own_commands_and_files_reach_the_model_with_secrets_masked(chat, tmp_path, home, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "sk-9f8e7d6c5b4a39281706")
    (tmp_path / "my notes").mkdir()
    (tmp_path / "my notes/计划.txt").write_text(f"plan {secret}")
    (home / "private").write_text("private")
    with ModelServer(["Read."]) as server, chat(server) as tty:
        tty.send("!cat my*/*; exit 3", r"plan \[secret\]\nexit status 3")
        tty.type(f"See @{home}/private\r")
        tty.until(r"is hidden.*> See @")
        tty.type(f"{CTRL_C}See @my")
        tty.until('@"my notes/')
        tty.type("\t")
        tty.until('> See @"my notes/')
        tty.type("计")
        tty.until("计划.txt")
        tty.type("\t")
        tty.until('> See @"my notes/计划.txt"')
        tty.send("", "attached: my notes/计划.txt.*Read")
    sent = "".join(server.requests[0].user_texts)
    assert (sent.count("plan [secret]"), secret in sent, "Exit status 3" in sent) == (2, False, True)


@needs_sandbox
def test_jobs_are_counted_listed_and_stopped(chat):
    script = [call("bash", command="sleep 600", run_in_background=True), "Started."]
    with ModelServer(script) as server, chat(server, "Go.", ready=r"Started\.\n.*1 job\Z") as tty:
        tty.until(EMPTY_PROMPT)
        tty.send("/jobs", "job-1 +running +bash sleep 600")
        tty.send("/jobs stop 7", "No such job")
        tty.send("/jobs stop 1", "Stopped job-1")
        tty.send("/jobs", "job-1 +killed")
        assert not tty.text.endswith("job")


def test_a_change_of_model_outlives_the_program_and_a_pipe_runs_no_shell_command(snaffle, tmp_path):
    (patch := tmp_path / "patch.yml").write_text("[]")
    with ModelServer(counting) as server:
        snaffle("chat", "One.", input="!touch made\n/model compatible/y\n", server=server)
        patch.write_text(f"- {{id: providers, config: {{compatible: {{base_url: '{server.url}'}}}}}}")
        assert snaffle("chat", "--continue", "--patch", patch, input="Two.").stdout == "Answer 3.\n"
    assert server.requests[-1].user_texts == ["One.", "!touch made", "Two."]
    assert server.requests[-1].body["model"] == "y"


NESTING = """
from snaffle.services.tools import Call, Tools, tool

def apply(tools: Tools):
    @tool
    async def inner() -> str:
        "Be called."
        return "deep"

    @tool
    async def outer(call: Call) -> str:
        "Call another."
        await tools.call_nested(call, "inner", {})
        return "shallow"

    tools.register(inner)
    tools.register(outer)
"""


def test_the_calls_that_a_tool_makes_are_nested_under_it(chat, snaffle, tmp_path):
    nested, options = "→ outer {}\n    → inner {}\n    ← deep\n← shallow\n", plugin(tmp_path, NESTING)
    with ModelServer([call("outer"), "Done."] * 2) as server:
        with chat(server, *options, "--profile", "minimal", "Go.", ready="Done.") as tty:
            assert nested in tty.text
        assert nested in snaffle("run", *options, "Go.", server=server).stderr
    shown = snaffle("sessions", "show").stdout
    assert re.search(
        r"\d  \S+ +tool/call +outer.*\d      \S+ +tool/call +inner[^\n]*, within ", shown, re.DOTALL
    )


def test_undo_is_on_and_a_resumed_chat_leaves_out_what_was_undone(chat, tmp_path):
    with ModelServer(["Kept.", call("write", file_path="x.txt", content="x"), "Written."]) as server:
        with chat(server) as tty:
            tty.send("One.", "Kept.")
            tty.send("Two.", "Written.")
            assert (tmp_path / "x.txt").exists()
            tty.send("/undo", "/undo.*x.txt")
            tty.type(CTRL_D)
            assert (tty.status(), (tmp_path / "x.txt").exists()) == (0, False)
        with chat(server, "--continue") as tty:
            assert ("Kept." in tty.text, "Two." in tty.text, "x.txt" in tty.text) == (True, False, False)


def test_ctrl_d_waits_for_the_turn(chat):
    with ModelServer([Reply(["Half", hold := Hold(), " and half."])]) as server, chat(server) as tty:
        tty.type(f"Go.\r{CTRL_D}")
        tty.until(r"Half.*↳ /exit .waits")
        hold.release()
        assert (tty.status(), "Half and half." in tty.text) == (0, True)
        tty.assert_left_in_order()


def test_a_users_command_that_floods_the_screen_shows_its_start_and_its_end(chat):
    with ModelServer() as server, chat(server) as tty:
        tty._stream.feed = len  # The emulator would take a minute over a megabyte.
        tty.type("!yes a long line of output | head -c 50000000; echo the e''nd\r")
        tty.until(lambda: b"the end" in tty.raw[-5000:])
    assert b"only the end will be shown" in tty.raw
    assert len(tty.raw) < 4_000_000


def test_clear_keeps_the_mode(chat):
    with ModelServer([call("write", file_path="x", content=""), "Refused."]) as server, chat(server) as tty:
        tty.send("/plan", "Plan mode is on")
        tty.send("/clear", "/clear\nsession: ")
        tty.send("Write.", "In plan mode you may only read.*Refused")
