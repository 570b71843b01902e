from snaffle.testing import call


def check_options(request):
    yield {"calls": [call("run_code", code="await glob(pattern='*')"), call("run_code", code="1 / 0")]}
