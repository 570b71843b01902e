"""A command has Unix sockets of its own, and none of the host's, with the newest Landlock and without it."""

import shlex
import shutil
import socket

import pytest

from snaffle.plugins.workspace.shell.warden import landlock, sockets
from tests.plugins.workspace.rig import needs_sandbox, open_bench, put
from tests.plugins.workspace.test_sandbox import python

pytestmark = needs_sandbox

OWN = """
import errno, os, stat, threading
from socket import *

def talk(address, family=AF_UNIX):
    server = socket(family); server.bind(address); server.listen()
    client = socket(family); client.settimeout(30)
    address = address if family == AF_UNIX else server.getsockname()
    thread = threading.Thread(target=client.connect, args=[address])
    thread.start(); thread.join()
    client.send(b"hi")
    assert server.accept()[0].recv(2) == b"hi"
    return server

os.umask(0o077)
kept = [talk("/tmp/s"), talk("\\0s"), talk(("127.0.0.1", 0), AF_INET)]
assert stat.filemode(os.stat("/tmp/s").st_mode) == "srwx------"
os.chdir("/tmp")
try:
    talk("s")
except OSError as error:
    print(errno.errorcode[error.errno])
os.unlink("s")
print(errno.errorcode[socket(AF_UNIX).connect_ex("s")])
talk("s").close()
print(errno.errorcode[socket(AF_UNIX).connect_ex("s")])
"""


@pytest.fixture(params=["landlock", "warden"])
def guard(request, monkeypatch):
    if request.param == "warden":
        monkeypatch.setattr(landlock, "guards_sockets", lambda: False)
    if not (landlock.guards_sockets() if request.param == "landlock" else sockets.possible()):
        pytest.skip("needs a newer Linux")


@pytest.mark.parametrize("mode", ["workspace-write", "read-only"])
async def test_a_command_can_use_sockets_of_its_own(guard, work, mode):
    async with open_bench(work, sandbox={"mode": mode}) as bench:
        assert await bench.bash(python(OWN)) == "EADDRINUSE\nENOENT\nECONNREFUSED\n"


async def test_a_process_pool_with_a_fork_server_works(guard, bench, work):
    """It is the default from Python 3.14 on."""
    source = (
        "import multiprocessing\nif __name__ == '__main__':\n"
        "    with multiprocessing.get_context('forkserver').Pool(1) as pool: print(pool.map(abs, [-1, -2]))"
    )
    put(work, {"pool.py": source})
    program = shutil.which("python3.14") or shlex.split(python(""))[0]
    assert await bench.bash(f"{program} pool.py") == "[1, 2]\n"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
async def test_a_socket_that_the_host_made_is_out_of_reach(guard, bench, work, kind):
    with socket.socket(socket.AF_UNIX, kind) as server:
        server.bind(f"{work}/host")
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        source = f"""
import os
from socket import *
socket(AF_UNIX).bind("own"); os.unlink("own"); os.link("host", "own"); os.symlink("host", "link")
for name in ("host", "own", "link"):
    try:
        client = socket(AF_UNIX, {kind:d})
        client.connect(name) if {kind:d} == SOCK_STREAM else client.sendto(b"hi", name)
    except (PermissionError, ConnectionRefusedError):
        print("refused")
"""
        assert await bench.bash(python(source)) == "refused\n" * 3
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(2)


async def test_where_nothing_can_guard_sockets_the_model_is_told_what_to_do(bench, monkeypatch):
    monkeypatch.setattr(landlock, "guards_sockets", lambda: False)
    monkeypatch.setattr(sockets, "possible", lambda: False)
    assert "unsandboxed=true" in await bench.bash(python("import socket; socket.socket(socket.AF_UNIX)"))
