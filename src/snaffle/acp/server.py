"""Answers an editor's requests. Each session has a harness of its own, for its folder and MCP servers."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from importlib.metadata import version
from typing import Any

import acp
from acp import schema
from acp.connection import StreamDirection, StreamEvent

from snaffle import aio
from snaffle.acp.conversation import Conversation
from snaffle.acp.prompts import mcp_rows, read_prompt
from snaffle.acp.updates import Update, joined
from snaffle.harness import Harness
from snaffle.services.store import NoSession
from snaffle.support.tracebacks import describe

OpenHarness = Callable[[str, list[dict[str, Any]]], AbstractAsyncContextManager[aio.Harness]]
"""Opens a harness, given its workspace and overrides."""

_INVALID_PARAMS, _INTERNAL_ERROR, _NOT_FOUND = -32602, -32603, -32002


class Session:
    """The asyncio side of a `Conversation`. Updates reach the editor in order, and before what follows."""

    def __init__(self, editor: acp.Client, harness: aio.Harness, id: str = "") -> None:
        self.id, self.harness = id, harness
        self.turns: set[asyncio.Task[Any]] = set()
        self._editor, self._loop = editor, asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Update] = asyncio.Queue()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Start or load the session, and pass its updates on for the length of the block."""

        async def open(harness: Harness) -> str:
            self.conversation = Conversation(harness, self._send, aio.on_host(self._choose))
            await self.conversation.open(self.id or None)
            return self.conversation.agent.id

        sender = asyncio.create_task(self._pass_on())
        try:
            self.id = await self.run(open)
            yield
        finally:
            await self.cancel()
            sender.cancel()

    async def run(self, work: Callable[[Harness], Any]) -> Any:
        """Run a function on the harness's thread, and see that the editor has had its updates."""
        try:
            return await self.harness.call(work)
        finally:
            await self._outbox.join()

    async def cancel(self) -> None:
        """Stop the running prompt, and any that wait."""
        for turn in (turns := set(self.turns)):
            turn.cancel()
        await asyncio.gather(*turns, return_exceptions=True)

    def _send(self, update: Update) -> None:
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, update)

    async def _pass_on(self) -> None:
        outbox = self._outbox
        while True:
            waiting = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
            try:
                for update in joined(waiting):
                    await self._tell(update)
            finally:
                for _ in waiting:
                    outbox.task_done()

    async def _tell(self, update: Update) -> None:
        try:
            checked = schema.SessionNotification.model_validate({"sessionId": self.id, "update": update})
            await self._editor.session_update(self.id, checked.update)
        except ConnectionError:
            pass  # The editor has gone, and the server is about to end.
        except ValueError:
            logging.getLogger("snaffle").exception("An update could not be sent to the editor.")

    async def _choose(self, call: Update, options: list[dict[str, str]]) -> str | None:
        await self._outbox.join()
        response = await self._editor.request_permission(
            session_id=self.id,
            tool_call=schema.ToolCallUpdate.model_validate(call),
            options=[schema.PermissionOption.model_validate(option) for option in options],
        )
        chosen = response.outcome.option_id if isinstance(response.outcome, schema.AllowedOutcome) else None
        return chosen if any(option["optionId"] == chosen for option in options) else None


class Server:
    """The agent's side of the protocol. The SDK calls a method for each of the editor's requests."""

    def __init__(self, open_harness: OpenHarness) -> None:
        self._open_harness = open_harness
        self._sessions: dict[str, tuple[Session, AsyncExitStack]] = {}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer until the editor closes its end, and then close every session."""
        try:
            agent: Any = self  # The SDK refuses the optional methods that are not here.
            await acp.run_agent(agent, writer, reader, observers=[self._offer_commands])
        finally:
            await asyncio.gather(*map(self.close_session, list(self._sessions)))

    def on_connect(self, editor: acp.Client) -> None:
        """Keep the way back to the editor."""
        self._editor = editor

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        """Say what Snaffle can do. It speaks one version of the protocol, which the editor may refuse."""
        capabilities = {
            "loadSession": True,
            "promptCapabilities": {"image": True, "embeddedContext": True},
            "mcpCapabilities": {"http": True, "sse": True},
            "sessionCapabilities": {"close": {}},
        }
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_capabilities=schema.AgentCapabilities.model_validate(capabilities),
            agent_info=schema.Implementation(name="snaffle", title="Snaffle", version=version("snaffle")),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        """Start a session in the folder `cwd`."""
        session = await self._open("", cwd, mcp_servers or ())
        modes = await session.run(lambda _: session.conversation.modes())
        return schema.NewSessionResponse(session_id=session.id, modes=modes)

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        """Go on with a stored session, once the editor has been told its history."""
        await self.close_session(session_id)
        session = await self._open(session_id, cwd, mcp_servers or ())
        await session.run(lambda _: session.conversation.offer_commands())
        return schema.LoadSessionResponse(modes=await session.run(lambda _: session.conversation.modes()))

    async def close_session(self, session_id: str, **_: Any) -> None:
        """Stop a session's work, and let go of its log and its MCP servers."""
        if found := self._sessions.pop(session_id, None):
            await found[1].aclose()

    async def prompt(self, session_id: str, prompt: Sequence[object], **_: Any) -> schema.PromptResponse:
        """Run a turn or a slash command."""
        session = self._find(session_id)
        with _reported(_INVALID_PARAMS):
            content = read_prompt(prompt)
        session.turns.add(
            turn := asyncio.create_task(session.run(lambda _: session.conversation.prompt(content)))
        )
        turn.add_done_callback(session.turns.discard)
        try:
            with _reported(_INTERNAL_ERROR, session.harness.mask):
                return schema.PromptResponse(stop_reason=await turn)
        except asyncio.CancelledError:
            return schema.PromptResponse(stop_reason="cancelled")

    async def cancel(self, session_id: str, **_: Any) -> None:
        """Stop the session's turn. Its `prompt` then answers `cancelled`."""
        if found := self._sessions.get(session_id):
            await found[0].cancel()

    async def set_session_mode(
        self, session_id: str, mode_id: str, **_: Any
    ) -> schema.SetSessionModeResponse:
        """Put the session in another mode."""
        session = self._find(session_id)
        with _reported(_INVALID_PARAMS):
            await session.run(lambda _: session.conversation.set_mode(mode_id))
        return schema.SetSessionModeResponse()

    async def _open(self, id: str, cwd: str, servers: Sequence[object]) -> Session:
        if not os.path.isabs(cwd):
            raise acp.RequestError(_INVALID_PARAMS, f'cwd must be a full path, which "{cwd}" is not.')
        with _reported(_INTERNAL_ERROR):
            async with AsyncExitStack() as stack:
                harness = await stack.enter_async_context(self._open_harness(cwd, mcp_rows(servers)))
                session = Session(self._editor, harness, id)
                await stack.enter_async_context(session.opened())
                self._sessions[session.id] = session, stack.pop_all()
        return session

    def _find(self, id: str) -> Session:
        if id not in self._sessions:
            raise acp.RequestError(_NOT_FOUND, f"The session {id} is not open. Load it first.")
        return self._sessions[id][0]

    async def _offer_commands(self, event: StreamEvent) -> None:
        """An editor drops updates until it knows a new session's id, so this waits for that to be sent."""
        result = event.message.get("result") if event.direction == StreamDirection.OUTGOING else None
        if isinstance(result, dict) and (found := self._sessions.get(result.get("sessionId", ""))):
            await found[0].run(lambda _: found[0].conversation.offer_commands())


@contextlib.contextmanager
def _reported(code: int, mask: Callable[[str], str] = str) -> Iterator[None]:
    """Put an error's own words in the message, which is the part that editors show."""
    try:
        yield
    except Exception as error:
        raise acp.RequestError(
            _NOT_FOUND if isinstance(error, NoSession) else code, mask(describe(error))
        ) from None
