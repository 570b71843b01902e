from pydantic_monty import Monty

from snaffle.testing import call


def check_options(request):
    with Monty():  # Its first use starts one Tokio runtime, which the library keeps for the whole process.
        pass
    yield {"calls": [call("run_code", code="await todo_write(todos=[])")]}
