from tests.model_server import ModelServer


def check_options(request):
    async def exercise(harness):
        await (await harness.agent(model="compatible/x")).run("Hello.")

    with ModelServer(lambda request: "Hi.") as server:
        yield {"config": {"compatible": {"base_url": server.url}}, "exercise": exercise}
