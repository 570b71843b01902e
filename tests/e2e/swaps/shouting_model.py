"""Takes the place of the HTTP providers."""

from snaffle import Llm, Text
from snaffle.services.content import text_of
from snaffle.services.llm import Completion, Provider


class Shouter:
    def body(self, request):
        return b"{}"

    async def stream(self, request, on_chunk):
        return Completion((Text(text_of(request.messages[-1].content).upper()),))


def apply(llm: Llm):
    llm.register(Provider("compatible", Shouter()))
