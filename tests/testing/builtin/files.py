from snaffle.testing import call


def check_options(request):
    async def exercise(harness):
        if "edit" in [schema.name for schema in harness.tools.schemas(None)]:
            await harness.tools.call("write", {"file_path": "a", "content": "old"})
            await harness.tools.call("edit", {"file_path": "a", "old_string": "old", "new_string": "new"})

    yield {"calls": [call("read", file_path=".")], "exercise": exercise}
