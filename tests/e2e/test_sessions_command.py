"""Each verb of `snaffle sessions`, as a process."""

import json
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forks
from tests.model_server import ModelServer, call

SAMPLE = (Path(__file__).parents[1] / "services/format-1.jsonl").read_bytes()
GREET = Path(__file__).parents[2] / "examples/greet"


@pytest.fixture
def plant(home):
    def plant(session="sample", data=SAMPLE):
        (path := home / f"sessions/{session}.jsonl").parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    return plant


@pytest.fixture
def sessions(snaffle):
    def run(*arguments, status=0):
        done = snaffle("sessions", *arguments)
        assert done.returncode == status, done.stderr
        return done

    return run


def values(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_real_run_is_listed_rebuilt_exported_and_replayed(snaffle, sessions, tmp_path):
    with ModelServer([call("greet", name="Ada"), "Done."]) as server:
        assert snaffle("run", "--patch", GREET / "patch.yml", "Greet 北京.", server=server).returncode == 0
    [info] = values(sessions("list", "--json"))
    assert (info["title"], info["workspace"]) == ("Greet 北京.", str(tmp_path))
    assert sessions("request", info["id"][:6], "--step", 1).stdout == server.requests[0].raw.decode() + "\n"
    assert sessions("request").stdout == server.requests[1].raw.decode() + "\n"
    assert "no step 3. This session has 2" in sessions("request", "--step", 3, status=2).stderr
    assert sessions("replay", "--patch", GREET / "patch.yml").stdout == "0 of 1 tool results differ.\n"

    sessions("export", "-o", "kept.jsonl")
    (tmp_path / "greet.py").write_text((GREET / "greet.py").read_text().replace("Hello", "Hi"))
    (tmp_path / "patch.yml").write_text((GREET / "patch.yml").read_text())
    changed = sessions("replay", "kept.jsonl", "--patch", "patch.yml", status=1).stdout
    assert "-Hello, Ada!\n+Hi, Ada!" in changed and changed.endswith("1 of 1 tool results differ.\n")


def test_with_no_sessions_the_verbs_say_so_and_write_nothing(sessions, home):
    assert "no sessions yet" in sessions("--profile", "minimal", "-n", 1).stderr
    assert "no sessions yet" in sessions("show", status=2).stderr
    assert "cannot be a session's id" in sessions("show", "../x", status=2).stderr
    assert not (home / "sessions").exists()


def test_show_prints_the_trajectory_and_filters_it(sessions, plant):
    plant()
    shown = sessions("show").stdout
    for part in ("Greetings", "tool greet (from greeter)", "deny by greeter at guard", '{"items": ["wave"]}'):
        assert part in shown
    assert values(sessions("show", "--json")) == [json.loads(line) for line in SAMPLE.splitlines()]
    assert [event["seq"] for event in values(sessions("show", "--json", "--source", "gone-plugin"))] == [15]
    assert 'Did you mean "tool/call"' in sessions("show", "--type", "tool/cal", status=2).stderr


def test_show_follows_what_another_process_logs(sessions, plant):
    plant()
    command = [sys.executable, "-m", "snaffle", "sessions", "show", "-f", "--json", "--type", "session/title"]
    with forks.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["title"] == "Greetings"
            sessions("rename", "sample", "New", "name")
            assert json.loads(follower.stdout.readline())["title"] == "New name"
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 130
    assert "New name" in sessions("list").stdout


def test_what_a_log_holds_cannot_act_on_the_terminal_or_pose_as_markdown(sessions, plant):
    plant(data=SAMPLE.replace(b"Greet Ada and Eve.", rb"Greet\u001b[2J\n```\n# Forged"))
    for verb in (["list"], ["show"], ["search", "forged"]):
        printed = sessions(*verb).stdout
        assert "\x1b" not in printed and "Greet\\x1b[2J" in printed
    assert "\n````\nGreet\x1b[2J\n```\n# Forged\n(image/png, 4 bytes)\n````\n" in sessions("export").stdout


def test_search_finds_phrases_in_any_case_and_not_the_logs_own_syntax(sessions, plant):
    plant()
    [hit] = values(sessions("search", "--json", "HELLO,", "ada"))
    assert (hit["info"]["id"], hit["seq"], hit["excerpt"]) == ("sample", 9, "Hello, Ada!")
    assert "event 13: 你好, Ada." in sessions("search", "你好").stdout
    assert sessions("search", "call_id").stdout == ""


def test_export_writes_the_log_as_it_is_to_a_new_private_file(sessions, plant, tmp_path):
    plant()
    sessions("export", "-o", "out.jsonl")
    assert "File exists" in sessions("export", "--format", "md", "-o", "out.jsonl", status=2).stderr
    assert (tmp_path / "out.jsonl").read_bytes() == SAMPLE
    assert stat.S_IMODE((tmp_path / "out.jsonl").stat().st_mode) == 0o600


def test_a_fork_in_the_middle_of_a_call_resumes(snaffle, sessions, plant):
    path = plant()
    fork = sessions("fork", "sample", "--at", 8).stdout.strip()
    with ModelServer(["Fine."]) as server:
        done = snaffle("run", "--profile", "minimal", "--session", fork, "Go on.", server=server)
    assert done.stdout == "Fine.\n"
    started, never = server.requests[0].tool_results
    assert "outcome is unknown" in started and "before this call ran" in never
    assert path.read_bytes() == SAMPLE


def test_request_works_without_the_provider(sessions, plant):
    plant()
    done = sessions("request", "--step", 4)
    assert json.loads(done.stdout)["messages"][-1]["content"][0]["text"] == "My PIN is [redacted]."
    assert "scripted/model is not loaded" in done.stderr


def test_delete_takes_whole_ids_and_deletes_none_if_one_is_wrong(sessions, plant):
    first, second = plant("build"), plant("build-2")
    assert "no session other" in sessions("delete", "build", "other", status=2).stderr
    assert first.exists()
    sessions("delete", "build")
    assert "To delete build-2, give its whole id" in sessions("delete", "build", status=2).stderr
    assert (first.exists(), second.exists()) == (False, True)


def test_damaged_and_newer_logs_are_explained_and_left_alone(snaffle, sessions, plant):
    path = plant("broken", data := SAMPLE.replace(b'{"type":"step/start","step":2', b"garbage"))
    plant("newer", b'{"type":"session/start","format":3}\n')
    assert "log format 3" in sessions("list").stdout
    shown = sessions("show", "broken", status=1)
    assert "Hello, Ada!" in shown.stdout and "damaged at line 12" in shown.stderr
    with ModelServer() as server:
        refused = snaffle("run", "--session", "broken", "Go on.", server=server)
    assert refused.returncode == 2 and "snaffle sessions fork broken" in refused.stderr
    forked = sessions("fork", "broken")
    assert "first 11 events" in forked.stderr
    assert values(sessions("show", "--json", forked.stdout.strip()))[-1]["reason"] == "interrupted"
    assert path.read_bytes() == data


def test_a_full_disk_fails_the_run_in_one_line_and_the_session_goes_on(snaffle):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    options = ("--profile", "minimal", "--patch", GREET / "patch.yml")
    with ModelServer([call("greet", name="a" * 60_000), "Fine."]) as server:
        failed = snaffle("run", *options, "Go.", server=server, preexec_fn=limit)
        resumed = snaffle("run", *options, "--continue", "Again.", server=server)
    assert failed.returncode == 1 and "error: Cannot write" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert resumed.stdout == "Fine.\n"
    assert server.requests[1].tool_results == ["The process ended before this call ran."]


def test_an_export_that_does_not_fit_leaves_no_file(snaffle, plant, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    plant()
    failed = snaffle("sessions", "export", "-o", tmp_path / "out.jsonl", preexec_fn=limit)
    assert failed.returncode == 2 and "Cannot write" in failed.stderr
    assert not (tmp_path / "out.jsonl").exists()
