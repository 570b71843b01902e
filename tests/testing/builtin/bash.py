from snaffle.testing import call


def check_options(request):
    yield {
        "calls": [call("bash", command="sleep 600 & echo done")],
        "overrides": [{"id": "permissions", "config": {"allow": ["bash"]}}],  # For where there is no sandbox.
    }
