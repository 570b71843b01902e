"""`snaffle doctor`, on sound and broken set-ups and against a scripted server."""

import os
import shutil

import pytest

from tests.model_server import ModelServer, Reply, call, failure

MINIMAL = ("--profile", "minimal")
KEY = "sk-0123456789abcdef"


def verdicts(done):
    return {line[8:22].strip(): line[:8].strip() for line in done.stdout.splitlines() if line[:8].strip()}


def sound(request):
    """Answer as a good model would."""
    if "door_code" in request.tools:
        return (
            f"It is {request.tool_results[0]}." if request.tool_results else call("door_code", room="Kestrel")
        )
    if "Ada" in request.user_texts[0]:
        return call(request.tools[0], name="Ada", age=36)
    return Reply(["One, ", "two."])


@pytest.mark.skipif(not (shutil.which("bwrap") and shutil.which("rg")), reason="needs bubblewrap and ripgrep")
@pytest.mark.usefixtures("no_forks")
def test_a_sound_set_up_passes_and_no_model_is_asked(snaffle):
    with ModelServer([]) as server:
        done = snaffle("doctor", env=os.environ | {"DEEPSEEK_API_KEY": KEY, "DEEPSEEK_BASE_URL": server.url})
    assert verdicts(done) == dict.fromkeys(["plugins", "sandbox", "ripgrep", "keys", "model"], "ok")
    assert "Set for deepseek" in done.stdout and KEY not in done.stdout + done.stderr
    assert (done.returncode, server.requests) == (0, [])


def test_a_missing_program_is_named_and_the_other_checks_go_on(snaffle, tmp_path_factory):
    done = snaffle("doctor", env=os.environ | {"PATH": str(tmp_path_factory.mktemp("empty"))})
    assert done.returncode == 1
    assert [verdicts(done)[name] for name in ("plugins", "ripgrep", "keys")] == ["ok", "FAILED", "skipped"]
    assert "install the package ripgrep" in done.stdout


def test_a_broken_plugin_is_named(snaffle, tmp_path):
    (tmp_path / "broken.py").write_text("def apply():\n    raise ValueError('No luck.')")
    (tmp_path / "patch.yml").write_text("- insert: [{id: broken, name: ./broken.py}]")
    done = snaffle("doctor", "--patch", "patch.yml")
    assert (done.returncode, verdicts(done)) == (1, {"plugins": "FAILED"})
    assert "broken" in done.stdout and "No luck." in done.stdout


def test_a_sound_model_passes_with_none_of_the_users_tools_and_leaves_no_session(snaffle):
    with ModelServer(sound) as server:
        done = snaffle("doctor", server=server)
    assert list(verdicts(done).items())[-4:] == [
        (name, "ok") for name in ("streaming", "call", "follow-up", "typed answer")
    ]
    assert len(server.requests) == 4
    assert not any("bash" in sent.tools for sent in server.requests)
    assert not snaffle("sessions", "list", "--json").stdout.strip("[]\n")


@pytest.mark.parametrize(
    ("request_number", "reply", "failed", "words"),
    [
        (0, Reply(["One, two."]), "streaming", "one piece"),
        (1, "I have no tools.", "call", "It said: I have no tools."),
        (1, call("door_code", room="Hawk"), "call", '"Hawk"'),
        (2, "It is a secret.", "follow-up", "lacks the tool's result"),
        (2, failure(400, "The role tool is unknown."), "follow-up", "The role tool is unknown."),
        (3, failure(400, "No such choice."), "typed answer", "No such choice."),
    ],
    ids=["whole", "no call", "wrong call", "no result", "refused result", "refused type"],
)
def test_a_fault_fails_its_own_check_alone(snaffle, request_number, reply, failed, words):
    def script(request):
        return reply if server.requests.index(request) == request_number else sound(request)

    with ModelServer(script) as server:
        done = snaffle("doctor", *MINIMAL, server=server)
    assert done.returncode == 1
    assert [name for name, verdict in verdicts(done).items() if verdict == "FAILED"] == [failed]
    assert words in done.stdout


def test_a_refused_key_ends_the_trial_and_is_not_shown(snaffle):
    with ModelServer([failure(401, f"{KEY} is wrong.")]) as server:
        done = snaffle("doctor", *MINIMAL, server=server, env=os.environ | {"COMPATIBLE_API_KEY": KEY})
    assert list(verdicts(done).items())[-1] == ("streaming", "FAILED")
    assert "is wrong" in done.stdout and KEY not in done.stdout + done.stderr
