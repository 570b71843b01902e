import os
import sys

# `python -m` puts the current folder first on the path, and a workspace must not be able to run code.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from snaffle.cli import main

main()
