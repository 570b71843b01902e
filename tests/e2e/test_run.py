"""`snaffle run`, as a process that talks HTTP to a scripted model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forks
from tests.model_server import Hold, ModelServer, Reply, call, failure

GREET = Path(__file__).parents[2] / "examples" / "greet" / "patch.yml"


def plugin(folder, source):
    (folder / "mine.py").write_text(source)
    (folder / "patch.yml").write_text("- insert:\n    - {id: mine, name: ./mine.py}\n")
    return "--patch", folder / "patch.yml"


def test_the_answer_alone_is_on_stdout(snaffle):
    with ModelServer([Reply("Let me see.", [call("greet", name="Ada")]), "Done."]) as server:
        done = snaffle("run", "--patch", GREET, "Greet Ada.", server=server)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    for expected in ["plugins: greet", "model: compatible/x", "Let me see.", "Hello, Ada!"]:
        assert expected in done.stderr


def test_json_prints_session_events(snaffle):
    with ModelServer([call("greet", name="Ada"), "Done.\u2028\x9b"]) as server:
        done = snaffle("run", "--json", "--patch", GREET, "Greet Ada.", server=server)
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert all({"type", "session", "seq", "time", "source"} <= event.keys() for event in events)
    last = {event["type"]: event for event in events}
    assert (last["tool/call"]["name"], last["tool/call"]["arguments"]) == ("greet", {"name": "Ada"})
    assert last["tool/result"]["call_id"] == last["tool/call"]["call_id"]
    assert last["tool/result"]["is_error"] is False
    assert last["assistant/message"]["content"] == [{"type": "text", "text": "Done.\u2028\x9b"}]
    assert events[-1]["reason"] == "completed"


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_the_prompt_can_come_from_stdin(snaffle, arguments):
    with ModelServer(["Done."]) as server:
        snaffle("run", *arguments, input="\ufeff你好\r\nthere\r\n", server=server)
    assert server.requests[0].user_texts == ["你好\nthere"]


@pytest.mark.parametrize(("piped", "sent"), [("-old\n+new\n", "Review.\n\n-old\n+new"), (" \n", "Review.")])
def test_what_is_piped_follows_the_prompt(snaffle, piped, sent):
    with ModelServer(["Done."]) as server:
        snaffle("run", "Review.", input=piped, server=server)
    assert server.requests[0].user_texts == [sent]


def test_a_patch_on_stdin_is_no_part_of_the_prompt(snaffle):
    with ModelServer(["Done."]) as server:
        patch = json.dumps([{"insert": [{"id": "greet", "name": str(GREET.with_name("greet.py"))}]}])
        done = snaffle("run", "Go.", "--patch", "/dev/stdin", input=patch, server=server)
    assert (server.requests[0].user_texts, "plugins: greet" in done.stderr) == (["Go."], True)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_silent_pipe_is_waited_for_aloud_unless_it_is_declined(blocking):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, blocking)
    with ModelServer(["Done.", "Done."]) as server, open(ours, "wb", 0) as pipe, open(theirs) as stdin:
        command = [sys.executable, "-m", "snaffle", "run", "Review.", "--profile", "minimal"]
        command += ["--model", "compatible/x", "--base-url", server.url]
        pipe.write(b"early, ")
        forks.run([*command, "--no-stdin"], stdin=stdin, capture_output=True, timeout=120, check=True)
        with forks.Popen(command, stdin=stdin, stderr=subprocess.PIPE, text=True) as process:
            said = process.stderr.readline()
            pipe.write(b"late")
            pipe.close()
            process.communicate()
    assert said == "Waiting for input on stdin. To send the prompt alone, add --no-stdin.\n"
    assert [request.user_texts for request in server.requests] == [["Review."], ["Review.\n\nearly, late"]]


def test_continue_takes_this_workspaces_latest_session(snaffle, tmp_path):
    (tmp_path / "other").mkdir()
    with ModelServer(lambda request: " ".join(request.user_texts)) as server:
        assert "no session to continue" in snaffle("run", "--continue", "x", server=server).stderr
        first = snaffle("run", "--json", "one", server=server)
        snaffle("run", "--workspace", "other", "elsewhere", server=server)
        assert snaffle("run", "--continue", "two", server=server).stdout == "one two\n"
        session = json.loads(first.stdout.splitlines()[0])["session"]
        assert snaffle("run", "--session", session, "three", server=server).stdout == "one two three\n"


def test_control_characters_stay_text(snaffle):
    with ModelServer([call("greet", name="\x1b]0;title\x07"), "\x1b[2Jok\rfake"]) as server:
        done = snaffle("run", "--patch", GREET, "Go.", server=server)
    assert done.stdout == "\\x1b[2Jok\\rfake\n"
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ([failure(400, "too odd")], "too odd"),
        (lambda request: call("nothing", n=len(request.raw)), "2 steps"),
    ],
)
def test_a_failed_turn_exits_with_1(snaffle, script, reason):
    with ModelServer(script) as server:
        done = snaffle("run", "--max-steps", 2, "Go.", server=server)
    assert done.returncode == 1
    assert reason in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([" "], "Give a prompt"),
        (["x", "--profile", "minimel"], 'Did you mean "minimal"?'),
        (["x", "--patch", "absent.yml"], "absent.yml"),
        (["x", "--workspace", "absent"], "not a folder"),
        (["x", "--model", "gpt/4"], 'Unknown provider "gpt"'),
        (["x", "--model", "deepseek/deepseek-flash"], "DEEPSEEK_API_KEY"),
        (["x", "--base-url", "http://127.0.0.1:9"], "needs a model"),
        (["x", "--model", "ollama/x", "--session", "absent"], "absent"),
    ],
)
def test_bad_usage_exits_with_2(snaffle, arguments, reason):
    done = snaffle("run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
    assert "Traceback" not in done.stderr


def test_with_no_model_it_lists_the_ways_to_get_one(snaffle, home):
    (home / "patch.yml").write_text("- {id: local, disabled: true}\n")
    done = snaffle("run", "Hello.")
    assert done.returncode == 2
    for way in ["DEEPSEEK_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ollama/", "--base-url"]:
        assert way in done.stderr


def test_with_no_model_named_it_takes_the_provider_whose_key_is_set(snaffle, home, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-only-for-loopback")
    with ModelServer(["Done."]) as server:
        (home / "patch.yml").write_text(
            f"- id: providers\n  config: {{deepseek: {{base_url: '{server.url}'}}}}\n"
        )
        done = snaffle("run", "Hello.")
    assert "model: deepseek/" in done.stderr
    assert server.requests[0].headers["authorization"] == "Bearer sk-only-for-loopback"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def apply():\n    1 / 0\n", ["ZeroDivisionError", "mine.py:2"]),
        ("import absent_module\n", ["absent_module", "mine.py:1"]),
        ("def apply(:\n", ["SyntaxError", "mine.py", "line 1"]),
        ("x = 1\n", ["apply", "mine.py"]),
        ("class Db: ...\ndef apply(db: Db): ...\n", ["mine waits for Db"]),
    ],
)
def test_a_plugin_that_cannot_load_shows_its_own_place(snaffle, tmp_path, source, expected):
    with ModelServer() as server:
        done = snaffle("run", *plugin(tmp_path, source), "Go.", server=server)
    assert done.returncode == 2
    assert [text for text in expected if text not in done.stderr] == []
    assert "Traceback" not in done.stderr
    assert "snaffle/kernel" not in done.stderr


def test_a_workspace_cannot_run_code(snaffle, tmp_path):
    for name in ["click.py", "trio.py", "mine.py"]:
        (tmp_path / name).write_text("open('ran', 'w')\n")
    (tmp_path / "patch.yml").write_text("- insert: [{id: mine, name: ./mine.py}]\n")
    with ModelServer(["Done."]) as server:
        assert snaffle("run", "Go.", server=server, fresh=True).stdout == "Done.\n"
    assert not (tmp_path / "ran").exists()


def start(server, *arguments):
    command = [sys.executable, "-m", "snaffle", "run", "--model", "compatible/x", "--base-url", server.url]
    return forks.Popen([*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_ctrl_c_ends_the_turn_in_the_log_and_exits_with_130():
    with (
        ModelServer([Reply(["Partly", hold := Hold()])]) as server,
        start(server, "--json", "Go.") as process,
    ):
        hold.wait()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert process.returncode == 130
    assert json.loads(output.splitlines()[-1])["reason"] == "stopped"
    assert "Traceback" not in errors


def test_a_closed_pipe_is_quiet():
    with ModelServer([Reply([hold := Hold(), "Done."])]) as server, start(server, "--json", "Go.") as process:
        hold.wait()
        process.stdout.close()
        hold.release()
        assert "pipe" not in process.stderr.read().lower()
    assert process.returncode == 1


def test_help_imports_next_to_nothing():
    code = "import sys, snaffle.cli; snaffle.cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "click" in modules.split()
    assert not {"trio", "attrs", "msgspec"} & set(modules.split())


NOISY = """
import os
from snaffle import Tools, tool

print("imported")

@tool
async def noisy() -> str:
    print("called")
    os.system("echo child")
    return "quiet"

def apply(tools: Tools):
    tools.register(noisy)
"""


@pytest.mark.parametrize(
    "command",
    [
        ["run", "Go."],
        ["run", "--json", "Go."],
        ["tools", "call", "noisy"],
        ["tools"],
        ["plugins"],
        ["config"],
        ["sessions", "export"],
    ],
)
def test_what_a_plugin_prints_stays_out_of_the_result(snaffle, tmp_path, command):
    if command[0] == "sessions":
        with ModelServer(["Hello."]) as server:
            snaffle("run", "Hi.", server=server)
    with ModelServer([call("noisy"), "Done."]) as server:
        done = snaffle(*command, "--profile", "minimal", *plugin(tmp_path, NOISY), server=server)
    noise = {"imported", "called", "child"} if {"run", "call"} & set(command) else {"imported"}
    assert done.returncode == 0
    assert noise <= set(done.stderr.splitlines())
    assert done.stdout
    assert not noise & set(done.stdout.splitlines())


def test_an_answer_is_not_lost_for_a_character_that_the_locale_lacks(snaffle, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    with ModelServer(["Sunny in 北京."]) as server:
        done = snaffle("run", "Go.", server=server)
    assert (done.returncode, done.stdout) == (0, "Sunny in \\u5317\\u4eac.\n")


def test_a_prompt_in_an_argument_is_never_garbled(snaffle, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    with ModelServer(["Done."]) as server:
        snaffle("run", "北京", server=server)
        refused = snaffle("run", "caf\udce9", server=server)
    assert [request.user_texts for request in server.requests] == [["北京"]]
    assert refused.returncode == 2
    assert "not UTF-8 (at byte 3)" in refused.stderr


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_standard_stream_may_be_closed(closed):
    with ModelServer(["Done."]) as server:
        model = ["--model", "compatible/x", "--base-url", server.url]
        command = ["sh", "-c", f'exec "$@" {closed}>&-', "sh", sys.executable, "-m", "snaffle", "run", "Go."]
        done = subprocess.run([*command, *model], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "" if closed == 1 else "Done.\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_prompt_is_read_gives_130(number):
    command = [sys.executable, "-m", "snaffle", "run", "-"]
    with forks.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"x" * 2**20)  # More than a pipe holds, so it is reading.
        process.stdin.flush()
        process.send_signal(number)
        process.stdin.close()
        assert process.wait(60) == 130
        assert process.stderr.read() in (b"", b"Waiting for input on stdin.\n")


def test_closing_the_terminal_runs_the_cleanups(snaffle, tmp_path):
    source = (
        "import os, signal, trio\nfrom snaffle import Context\n"
        "async def apply(ctx: Context):\n"
        "    ctx.defer(lambda: print('cleaned'))\n"
        "    os.kill(os.getpid(), signal.SIGHUP)\n"
        "    os.kill(os.getpid(), signal.SIGHUP)\n"
        "    await trio.sleep_forever()\n"
    )
    done = snaffle(
        "plugins", *plugin(tmp_path, source), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    )
    assert done.returncode == 130
    assert "cleaned" in done.stderr


def test_a_thread_that_a_plugin_leaves_does_not_hold_the_process(snaffle, tmp_path):
    source = (
        "import threading\nfrom snaffle.cli import runner\nrunner.THREAD_GRACE = 0\n"
        "def apply():\n    threading.Thread(target=threading.Event().wait, name='poller').start()\n"
    )
    with ModelServer(["Done."]) as server:
        done = snaffle("run", "Go.", *plugin(tmp_path, source), server=server)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert "left a thread running: poller" in done.stderr


def test_a_misspelt_command_gets_a_suggestion(snaffle):
    assert "Did you mean 'run'?" in snaffle("rn").stderr
    assert "Did you mean 'check'?" in snaffle("plugins", "chek").stderr
