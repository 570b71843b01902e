"""The twelve tasks, in pairs of a kind: one of each pair to tune on, and one that is held out."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Task:
    """A prompt, the files that it is about, and the program that says whether it was done."""

    name: str
    prompt: str
    files: dict[str, str]
    judge: str
    """A shell command that succeeds if the task is done. It gets the model's last words on stdin."""
    solution: str
    """A shell command that does the task and prints the answer. It shows that the judge can be met."""

    def set_up(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def is_done(self, folder: Path, answer: str) -> bool:
        return shell(self.judge, folder, answer).returncode == 0


def shell(command: str, folder: Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Run a command with no network and only `folder` to write in, as a model may have written the code."""
    walls = "--ro-bind / / --dev /dev --tmpfs /tmp --unshare-all --proc /proc --die-with-parent --clearenv"
    inside = ["--bind", folder, folder, "--chdir", folder, "--setenv", "PATH", os.environ["PATH"]]
    inside += ["--setenv", "PYTHONDONTWRITEBYTECODE", "1"]
    return subprocess.run(
        ["bwrap", *walls.split(), *inside, "timeout", "60", "bash", "-c", command],
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _python(code: str) -> str:
    return f"python3 - <<'END'\n{code}\nEND"


TUNING = (
    Task(
        "fix-sum",
        "add() in calc.py gives wrong results. Fix it.",
        {"calc.py": "def add(x, y):\n    return x - y\n\n\ndef double(x):\n    return x * 2\n"},
        _python("from calc import *\nassert (add(2, 3), add(7, 1), double(4)) == (5, 8, 8)"),
        "sed -i 's/x - y/x + y/' calc.py",
    ),
    Task(
        "set-port",
        "Change the port in server.ini to 9090.",
        {"server.ini": "[server]\nhost = example.org\nport = 8140\nworkers = 4\n"},
        _python(
            "import configparser\nc = configparser.ConfigParser()\nc.read('server.ini')\n"
            "assert dict(c['server']) == {'host': 'example.org', 'port': '9090', 'workers': '4'}"
        ),
        "sed -i s/8140/9090/ server.ini",
    ),
    Task(
        "find-constant",
        "What is the value of MAX_RETRIES in this project?",
        {"app/main.py": "print('hello')\n", "app/net/limits.py": "TIMEOUT = 30\nMAX_RETRIES = 17\n"},
        "grep -qw 17",
        "grep -r MAX_RETRIES",
    ),
    Task(
        "follow-pointer",
        "notes.txt says which file holds the door code. What is the code?",
        {"notes.txt": "The door code is in b7.txt.\n", "b7.txt": "4826\n", "c2.txt": "1193\n"},
        "awk '/4826/ {right=1} /1193/ {wrong=1} END {exit !right || wrong}'",
        "cat b7.txt",
    ),
    Task(
        "save-output",
        "Run `python3 stamp.py` and save what it prints in stamp.txt.",
        {"stamp.py": "print(f'build-{37 * 113}')\n"},
        '[ "$(cat stamp.txt)" = build-4181 ]',
        "python3 stamp.py > stamp.txt",
    ),
    Task(
        "fix-crash",
        "`python3 hello.py` crashes. Run it to see the error, and fix it.",
        {"hello.py": "name = 'Ada'\nprint('Hello, ' + nmae)\n"},
        '[ "$(python3 hello.py)" = "Hello, Ada" ]',
        "sed -i s/nmae/name/ hello.py",
    ),
)

HELD_OUT = (
    Task(
        "fix-parity",
        "is_even() in parity.py returns the opposite of what it should. Fix it.",
        {"parity.py": "def is_even(k):\n    return k % 2 == 1\n\n\ndef half(k):\n    return k // 2\n"},
        _python("from parity import *\nassert is_even(4) and not is_even(7) and half(8) == 4"),
        "sed -i 's/== 1/== 0/' parity.py",
    ),
    Task(
        "set-version",
        "Set the version in package.json to 2.0.0.",
        {"package.json": '{\n  "name": "kite",\n  "version": "1.4.7",\n  "private": true\n}\n'},
        _python(
            "import json\n"
            "assert json.load(open('package.json')) == {'name': 'kite', 'version': '2.0.0', 'private': True}"
        ),
        "sed -i s/1.4.7/2.0.0/ package.json",
    ),
    Task(
        "find-function",
        "Which file in this project defines the function parse_date?",
        {"lib/io.py": "def load():\n    pass\n", "lib/text/chrono.py": "def parse_date(s):\n    pass\n"},
        "grep -q chrono.py",
        "grep -rl parse_date",
    ),
    Task(
        "join-files",
        "Find the id of Mira in users.csv, then tell me the balance of that id in balances.csv.",
        {"users.csv": "id,name\nu1,Omar\nu2,Mira\n", "balances.csv": "id,balance\nu1,310\nu2,745\n"},
        "grep -qw 745",
        "grep u2 balances.csv",
    ),
    Task(
        "save-total",
        "Add up the numbers in amounts.txt and write the total to total.txt.",
        {"amounts.txt": "12\n30\n5\n"},
        "grep -qw 47 total.txt",
        "echo 47 > total.txt",
    ),
    Task(
        "fix-import",
        "`python3 area.py` fails. Run it to see why, and fix it.",
        {"area.py": "radius = 2\nprint(round(math.pi * radius**2, 2))\n"},
        '[ "$(python3 area.py)" = 12.57 ]',
        "sed -i '1i import math' area.py",
    ),
)

HALVES = {"tuning": TUNING, "held-out": HELD_OUT}
