from snaffle.testing import call


def check_options(request):
    yield {"calls": [call("subagent", prompt="Report.")]}
