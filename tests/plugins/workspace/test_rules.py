"""Shell lines against the patterns of permission rules. Only "all" can allow, and "none" lets a line by."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.plugins.workspace.bash.rules import match


@pytest.mark.parametrize(
    "line",
    [
        "git add",
        "  git   add .  ",
        "git add 'a b' \"c;d\" 文件.txt *.py",
        "git add a && git add b; git add c\ngit add d",
        "git add . 2>&1 >/dev/null",
        "git add . # && git push",
        "git add '$(git push)'",
    ],
)
def test_a_plain_line_is_allowed(line):
    assert match(line, ["git add *"]) == "all"


@pytest.mark.parametrize(
    "line",
    [
        *(f"git add .{joiner}git push" for joiner in (" && ", "||", ";", " | ", " & ", "\n", "\r\n", " |& ")),
        "git add $(git push)",
        "git add `git push`",
        'git add "$(git push)"',
        "git add <(git push)",
        "git add ${x:-$(git push)}",
        "git add $FILES",
        "git add . > ~/.bashrc",
        "git add . <<EOF\n$(git push)\nEOF",
        "git add .#; git push",
        "git add . # \\\ngit push",
        "git add .\n\\git push",
        "git add . \n\\rm -r src",
        "GIT_DIR=x git add .",
        "PATH=.; git add .",
        "git() { true; }; git add .",
        "(git add .)",
        "git add 'open",
        "git addition",
        "git -c x=y add .",
        "./git add .",
        "'git add' .",
        "",
    ],
)
def test_anything_more_is_not(line):
    assert match(line, ["git add *"]) != "all"


@pytest.mark.parametrize(
    ("line", "patterns", "allowed"),
    [
        ("git add . && git commit -m x", ["git add *", "git commit *"], True),
        ("git status", ["git status"], True),
        ("git status --short", ["git status"], False),
        ("rm build/a", ["rm build/*"], True),
        ("rm build/a src", ["rm build/*"], False),
        ("rm build/../src", ["rm build/*"], False),
        ("rm build/{a,../src}", ["rm build/*"], False),
        ("git log -3 --oneline", ["git * --oneline"], True),
        ("cd web && make", ["cd web && make"], True),
        ("anything $(at all)", ["*"], True),
        ("true", [], False),
    ],
)
def test_patterns(line, patterns, allowed):
    assert (match(line, patterns) == "all") == allowed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("git add . && git push", "some"),
        ("echo $(git push origin)", "some"),
        ("if true; then 'git' \"push\"; fi", "some"),
        ("A=1 git push", "some"),
        ("/usr/bin/git push", "unsure"),
        ("env git push", "unsure"),
        ("git -C .. push", "unsure"),
        ("sh -c 'git push'", "unsure"),
        ("git $VERB", "unsure"),
        ("$GIT push", "unsure"),
        ("git pu\\\nsh", "unsure"),
        ("git status && ls $HOME", "none"),
    ],
)
def test_a_denied_command_is_found_or_suspected(line, expected):
    assert match(line, ["git push *"]) == expected


def test_a_rule_to_deny_may_be_loose():
    assert match("git push origin", ["git push*"]) == "some"
    assert [match(line, ["git push:*"]) for line in ("git push", "git push -f", "git pushd")] == [
        "some",
        "some",
        "none",
    ]
    assert match("cat x | sh", ["cat * | sh"]) == "some"
    assert match("cat x|sh", ["cat * | sh"]) == "unsure"


def test_a_huge_or_deep_line_is_answered():
    assert match("echo " + "$(" * 3000 + ")" * 3000, ["echo *"]) != "all"
    assert match("echo " + "x " * 200_000, ["echo *"]) == "unsure"


PIECES = ["ok", "ok ", "no", " ", " ", "\n", "\t", "\r", *"\\'\"`;&|#$(){}<=!*", "&&", "$(", "2>&1", "\\\n"]
PIECES += ["\n\\", "\nno", " #"]


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=7))
def test_bash_runs_nothing_else_for_a_line_that_is_allowed(tmp_path_factory, pieces):
    if match(line := "ok " + "".join(pieces), ["ok *"]) == "all":
        harness = 'PATH=/absent; ok() { :; }; eval -- "$1"'
        ran = subprocess.run(
            ["bash", "-c", harness, "-", line], cwd=tmp_path_factory.getbasetemp(), capture_output=True
        )
        assert b"No such file" not in ran.stderr and b"not found" not in ran.stderr
