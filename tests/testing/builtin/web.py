from snaffle.services.web import Web
from tests.plugins.web.rig import client


def check_options(request):
    async def exercise(harness):
        if not (web := harness.kernel.find(Web)):
            return
        async with client(web, headers={"authorization": f"Bearer {web.token}"}) as http:
            if id := (await http.post("/api/sessions")).json().get("id"):
                async with http.stream("GET", f"/api/sessions/{id}/stream"):
                    await http.post(f"/api/sessions/{id}/turns", json={"text": "Hello.", "wait": True})

    yield {"config": {"port": 0}, "exercise": exercise}
