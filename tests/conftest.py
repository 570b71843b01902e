import gc
import os
import subprocess
import sys

import pytest

from tests import forks

PROVIDER_VARIABLES = ("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_API_BASE", "OLLAMA_HOST")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's state, keys or providers."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SNAFFLE_HOME", str(folder))
    for name in [name for name in os.environ if name.endswith(PROVIDER_VARIABLES)]:
        monkeypatch.delenv(name)
    return folder


@pytest.fixture(autouse=True)
def no_public_certificates(request, monkeypatch, home):
    """Every HTTP client would take 40 ms to load them, and only a real model's download needs them."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.setenv("SSL_CERT_DIR", str(home / "certificates"))


@pytest.fixture
def no_forks(monkeypatch):
    """Every program of this test starts afresh. Each command has a test that starts it so."""
    monkeypatch.setenv("SNAFFLE_NO_FORKS", "1")


@pytest.fixture
def snaffle(tmp_path):
    """Run the command as a process in tmp_path. `server=` points it at a scripted model server.

    The process is a fork that has imported Snaffle already, unless `fresh=True`.
    """

    def run(*arguments, server=None, input="", fresh=False, **options):
        model = ["--model", "compatible/x", "--base-url", server.url] if server else []
        command = [sys.executable, "-m", "snaffle", *map(str, arguments), *model]
        options = {"cwd": tmp_path, "timeout": 120} | options
        start = subprocess.run if fresh else forks.run
        return start(command, input=input, capture_output=True, encoding="utf-8", **options)

    return run


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a server or a deadline, and meanwhile another can use the core."""
    return (os.cpu_count() or 1) + 2


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so neither the collector nor a test's count of objects need go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # As the command does.
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    """CI installs everything, so a skip there means that a test has silently stopped running."""
    if report.skipped and os.environ.get("SNAFFLE_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped where nothing may skip: {report.longrepr}"
    return report
