from snaffle.testing import call


def check_options(request):
    yield {"calls": [call("run_code", code="await todo_write(todos=[])")]}
