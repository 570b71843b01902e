def check_options(request):
    yield {"replaces": "session-store"}
