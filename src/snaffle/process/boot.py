"""The program that a plugin's process starts with: `python boot.py MODULE MEMORY TAG PATHS...`.

It runs in any environment, and uses the host's own copy of Snaffle, so that both ends speak alike.
"""

import faulthandler
import importlib.util
import os
import resource
import sys


def _main(module: str, memory: str, tag: str, *paths: str) -> None:
    faulthandler.enable(all_threads=False)  # A crash then prints the plugin's file and line.
    if int(memory):
        resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
    if not tag:
        sys.path[:] = paths
    elif tag == sys.implementation.cache_tag:  # The host's libraries fit, and stand behind its own.
        sys.path += [path for path in paths if path not in sys.path]
    folder = os.path.dirname(os.path.dirname(__file__))
    spec = importlib.util.spec_from_file_location("snaffle", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["snaffle"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    socket = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        main = importlib.import_module(module).main
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} has no module {error.name}. Install snaffle in its environment.")
    main(socket)


if __name__ == "__main__":
    _main(*sys.argv[1:])
