import shutil

import pytest

from snaffle.testing import call


def check_options(request):
    if not shutil.which("rg"):
        pytest.skip("needs ripgrep")
    yield {"calls": [call("glob", pattern="*"), call("grep", pattern="a")]}
