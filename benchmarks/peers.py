"""Who is measured, and the scratch environment that each one is installed in."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import AGENT, COLD_START, DURABLE, KERNEL

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "snaffle-benchmarks"

COMMAND = "snaffle run"
"""The driver that is Snaffle's own command."""


class Peer(NamedTuple):
    driver: str
    """The name of its file in agents/, in kernels/, or in both."""
    packages: tuple[str, ...]
    """What to install. The first gives the peer's version."""
    workloads: tuple[str, ...]
    rival: bool = True
    node: bool = False
    suffix: str = ""
    """Tells its environment from that of another peer whose first package is the same."""


_THIS_CLONE = (f"snaffle @ {ROOT.as_uri()}",)

_LANGGRAPH = ("langgraph", "langchain", "langchain-openai")
_WITHOUT_LOG = tuple(name for name in AGENT if name != DURABLE)

PEERS = {
    "snaffle": Peer("snaffle", _THIS_CLONE, (*AGENT, *KERNEL), rival=False),
    "snaffle-trio": Peer("snaffle_trio", _THIS_CLONE, _WITHOUT_LOG, rival=False),
    "snaffle-run": Peer(COMMAND, _THIS_CLONE, (COLD_START,), rival=False),
    "agno": Peer("agno", ("agno", "openai"), _WITHOUT_LOG),
    "langgraph": Peer("langgraph", _LANGGRAPH, _WITHOUT_LOG),
    "openai-agents": Peer("openai_agents", ("openai-agents",), _WITHOUT_LOG),
    "pydantic-ai": Peer("pydantic_ai", ("pydantic-ai-slim[openai]",), _WITHOUT_LOG),
    "agno-sqlite": Peer("agno", ("agno[sqlite]", "openai"), (DURABLE,), suffix="-sqlite"),
    "langgraph-sqlite": Peer(
        "langgraph", (*_LANGGRAPH, "langgraph-checkpoint-sqlite"), (DURABLE,), suffix="-sqlite"
    ),
    "openai-agents-sqlite": Peer("openai_agents", ("openai-agents",), (DURABLE,)),
    "cordis": Peer(
        "cordis", ("@deepseek-ai/cordis",), ("emit", "waterfall", "load", "swap", "memory"), node=True
    ),
    "cordispy": Peer("cordispy", ("cordispy",), ("emit", "load", "task", "swap", "memory")),
    "deepseek-cordis": Peer("deepseek_cordis", ("deepseek-cordis",), (*KERNEL,)),
    "pyee": Peer("pyee", ("pyee",), ("emit",)),
    "floor": Peer("floor", ("trio", "httpx2", "msgspec"), (*AGENT, "emit", "waterfall", "task"), rival=False),
}


def _distribution(peer: Peer) -> str:
    return peer.packages[0].split()[0].partition("[")[0]


def home(peer: Peer, cache: Path) -> Path:
    """Return the peer's environment. Each Python has its own, so that all peers run on the same one."""
    name = _distribution(peer).replace("/", "-") + peer.suffix
    return cache / "python-{}.{}.{}".format(*sys.version_info) / name


def _uv() -> list[str] | None:
    if path := shutil.which("uv"):
        return [path]
    return [sys.executable, "-m", "uv"] if importlib.util.find_spec("uv") else None


def install(peer: Peer, cache: Path) -> None:
    """Install a peer once, and Snaffle every time. Both pip and uv are made to compile bytecode."""
    folder = home(peer, cache)
    done = folder / "installed"
    if done.exists() and peer.packages != _THIS_CLONE:
        return
    print(f"Installing {_distribution(peer)} in {folder}", file=sys.stderr)
    if peer.node:
        command = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--prefix", str(folder)]
    else:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        python = ["--python", str(folder / "bin/python")]
        if uv := _uv():
            command = [*uv, "pip", "install", "-q", *python, "--exact", "--compile-bytecode"]
            command += ["--reinstall-package", "snaffle"]
        else:
            command = [sys.executable, "-m", "pip", *python, "install", "-q", "--compile"]
    subprocess.run([*command, *peer.packages], check=True)
    done.touch()


def describe(peer: Peer, cache: Path) -> dict[str, str | int]:
    """Return the installed version, and the bytes installed with and without bytecode."""
    folder = home(peer, cache)
    if peer.node:
        packages = folder / "node_modules"
        version = json.loads((packages / peer.packages[0] / "package.json").read_bytes())["version"]
        version += " on Node " + subprocess.check_output(["node", "--version"], text=True).strip()
    else:
        [packages] = folder.glob("lib/*/site-packages")
        [found] = importlib.metadata.distributions(name=_distribution(peer), path=[str(packages)])
        version = found.version
    sizes = [(name, os.path.getsize(f"{at}/{name}")) for at, _, names in os.walk(packages) for name in names]
    return {
        "version": f"{_distribution(peer)} {version}",
        "bytes": sum(size for name, size in sizes if not name.endswith(".pyc")),
        "compiled_bytes": sum(size for _, size in sizes),
    }
