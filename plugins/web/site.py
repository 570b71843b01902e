"""What the views share: the live state, the templates, and the frame around every page."""

import functools
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from snaffle.kernel import Context, State
from snaffle.kernel.tree import Tree
from snaffle.plugins.web import markup
from snaffle.plugins.web.activity import Activity
from snaffle.plugins.web.approvals import Approvals
from snaffle.plugins.web.conversations import Conversations
from snaffle.plugins.web.jobs import Background
from snaffle.plugins.web.logs import Log, Logs
from snaffle.plugins.web.sidebar import Sidebar
from snaffle.services.credentials import ErrorMasker

if TYPE_CHECKING:
    import jinja2

Routes = dict[str, Callable[["Site", Request], Awaitable[Response]]]

_FOLDER = Path(__file__).parent
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class Site:
    """What each view is handed with its request."""

    def __init__(self, ctx: Context, idle_seconds: float) -> None:
        self.kernel = ctx.kernel
        self.mask = ErrorMasker(ctx)
        self.activity = Activity(ctx, self.mask)
        self.approvals = Approvals(ctx, self.activity)
        self.conversations = Conversations(ctx, self.activity, idle_seconds)
        self.jobs = Background(ctx, self.activity)
        self.logs = Logs(ctx, self.activity)
        self.sidebar = Sidebar(ctx)

    async def log(self, request: Request) -> Log:
        log = await self.logs.get(request.path_params["session"])
        if conversation := self.conversations.open.get(log.id):
            conversation.log = log
        return log

    def state(self, session: str) -> str:
        if self.approvals.of(session):
            return "waiting"
        conversation = self.conversations.open.get(session)
        return "running" if session in self.activity.turns or (conversation and conversation.busy) else "idle"

    def troubled(self) -> bool:
        tree = self.kernel.find(Tree)
        return bool(tree and tree.failure) or any(p.state is State.FAILED for p in self.kernel.plugins())

    def raised(self, session: str, call_id: str) -> str:
        return self.activity.raised.get((session, call_id), "")

    def part(self, name: str, *arguments: object) -> str:
        """Render a macro: `chat.draft` is `draft` in `parts/chat.html`."""
        file, macro = name.split(".")
        return str(getattr(_templates().get_template(f"parts/{file}.html").module, macro)(*arguments))

    def html(self, template: str, status: int = 200, **values: Any) -> Response:
        text = _templates().get_template(template).render(values)
        return HTMLResponse(text.encode(errors="replace"), status)

    def page(self, template: str, status: int = 200, *, log: Log | None = None, **values: Any) -> Response:
        return self.html(template, status, site=self, log=log, now=time.time(), **values)


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update({function.__name__: function for function in markup.FILTERS})
    return environment


async def static(request: Request) -> Response:
    """Serve one of the UI's style sheets, scripts or icons."""
    name = request.path_params["name"]
    for file in (_FOLDER / "static").iterdir():
        if file.name == name and file.suffix in _TYPES:
            return Response(file.read_bytes(), media_type=_TYPES[file.suffix])
    raise HTTPException(404, "There is no such file.")
