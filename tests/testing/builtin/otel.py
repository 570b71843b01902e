from tests.otlp_collector import collector


def check_options(request):
    with collector() as (url, _, _):
        yield {"config": {"endpoint": url}}
