"""An agent loop that uses no tools, and has the model improve on its first answer."""

from snaffle import Agents, Context, Llm, Reply, Text
from snaffle.services.content import text_of
from snaffle.services.llm import Request
from snaffle.services.log import UserMessage


class Drafter:
    def __init__(self, llm, model):
        self.id, self.model, self._llm = "drafts", model, llm

    async def run(self, prompt, *, on_event=None, key=None):
        draft = await self._ask(prompt)
        return Reply(await self._ask(f"Improve this: {draft}"), steps=2)

    async def _ask(self, text):
        completion = await self._llm.stream(Request(self.model, "", (), [UserMessage((Text(text),))]))
        return text_of(completion.content)


class Drafters:
    def __init__(self, llm):
        self._llm = llm

    async def open(self, *, model=None, **_):
        return Drafter(self._llm, self._llm.resolve(model))

    def find(self, session):
        return None


def apply(ctx: Context, llm: Llm):
    ctx.provide(Agents, Drafters(llm))
