"""`snaffle sessions`: look into and manage the session logs."""

import functools
import os
import textwrap
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
import msgspec
import trio

from snaffle.cli.groups import ListByDefault
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import DONE, FAILED, complain, run_command
from snaffle.cli.sessions_copy import copy
from snaffle.cli.sessions_paused import pending, resume
from snaffle.cli.terminal import keep_stdout, one_line, print_json, results, say, show, show_notice
from snaffle.harness import Harness
from snaffle.kernel import SnaffleError, suggest
from snaffle.services import trajectory
from snaffle.services.control import clean
from snaffle.services.history import request_at
from snaffle.services.lines import Log, title_of
from snaffle.services.llm import Llm, NoModel
from snaffle.services.log import SessionEvent, StepStart, ToolCalled, ToolResult, TurnStart

SHOWN = 2000
"""Characters of an event that `show` prints without --full."""

_COLOURS = {"user": "blue", "model": "cyan", "tool": "green", "agent": None, "session": None}

_session = click.argument("session", required=False)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one value a line.")


@click.group("sessions", cls=ListByDefault)
def command() -> None:
    """Look into and manage sessions.

    SESSION is an id or the start of one. Where it is optional, the default is the latest session.
    """


command.add_command(copy)
command.add_command(pending)
command.add_command(resume)


def _on_harness(body: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """The patches say which store the sessions are in, so each subcommand runs on a harness."""

    @common_options
    @functools.wraps(body)
    def run(options: Options, **arguments: Any) -> None:
        async def opened() -> int | None:
            async with options.open() as harness:
                return await body(harness, **arguments)

        keep_stdout()
        run_command(opened)

    return run


@command.command("list")
@click.option("--limit", "-n", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@_json
@_on_harness
async def list_(harness: Harness, limit: int | None, as_json: bool) -> None:
    """List the sessions, newest first."""
    found = (await harness.sessions.list())[:limit]
    if not found:
        say("There are no sessions yet.")
    for info in found if as_json else ():
        print_json(info)
    if found and not as_json:
        width = max(len(info.id) for info in found)
        rows = []
        for info in found:
            title = info.problem or one_line(info.title, 60) or "(empty)"
            where = f"subagent of {info.parent}" if info.parent else info.workspace
            text = click.style(clean(title), fg="red") if info.problem else clean(title)
            where = click.style(clean(one_line(where)), dim=True)
            rows.append(f"{info.id:{width}}  {_when(info.updated)}  {text}  {where}")
        show("\n".join(rows))


@command.command("show")
@_session
@click.option(
    "--source", "sources", multiple=True, metavar="NAME", help="user, model, tool, agent or a plugin."
)
@click.option(
    "--type", "types", multiple=True, metavar="TYPE", help="Such as tool/call, or tool for all tool/*."
)
@click.option("--full", is_flag=True, help="Do not shorten long messages and results.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing events as they are logged.")
@_json
@_on_harness
async def show_session(
    harness: Harness,
    session: str | None,
    sources: Sequence[str],
    types: Sequence[str],
    full: bool,
    follow: bool,
    as_json: bool,
) -> int:
    """Print the trajectory: prompts and schemas, messages, calls, decisions and results."""
    id = await harness.sessions.resolve(session)
    log = await harness.sessions.load(id)
    sources, types = _split(sources), _split(types)

    def wanted(event: SessionEvent) -> bool:
        kinds = {event.type, event.type.partition("/")[0]}
        return (not sources or event.source in sources) and (not types or bool(kinds.intersection(types)))

    async def print_events(events: Sequence[SessionEvent]) -> None:
        for event in filter(wanted, events):
            if as_json:
                print_json(event)
            else:
                show(_format(event, full))
            await trio.lowlevel.checkpoint()

    if log.events and not follow:
        _check(sources, "source", {*_COLOURS, *(event.source for event in log.events)})
    known = {str(kind.__struct_config__.tag) for kind in SessionEvent.__args__}
    _check(types, "type", known | {kind.partition("/")[0] for kind in known})
    if log.events and not as_json:
        heading = f"Session {id}  {_when(log.events[0].time)}"
        show(clean(f"{heading}  {'' if sources or types else title_of(log.events)}".strip()), bold=True)
    await print_events(log.events)
    if follow and not log.problem:
        await harness.sessions.follow(id, print_events, after=len(log.events))
    return _status(log)


@command.command()
@click.argument("words", nargs=-1, required=True, metavar="TEXT")
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=50, metavar="N", help="At most N sessions: 50."
)
@_json
@_on_harness
async def search(harness: Harness, words: Sequence[str], limit: int, as_json: bool) -> None:
    """Find the sessions whose messages, calls or results hold TEXT, in any case."""
    hits = await harness.sessions.search(" ".join(words), limit=limit + 1)
    for hit in hits[:limit]:
        if as_json:
            print_json(hit)
        else:
            more = f" (and {hit.matches - 1} more)" if hit.matches > 1 else ""
            show(clean(f"{hit.info.id}  {_when(hit.info.updated)}  {hit.info.title}"), bold=True)
            show(clean(f"  event {hit.seq}{more}: {hit.excerpt}"))
    if not hits:
        say("No session holds that text.")
    elif len(hits) > limit:
        say(f"These are the newest {limit}. Raise --limit for more.", dim=True)


@command.command()
@_session
@click.option(
    "--at", type=click.IntRange(1), metavar="SEQ", help="The last event to keep, as `show` numbers it."
)
@_on_harness
async def fork(harness: Harness, session: str | None, at: int | None) -> None:
    """Copy a session, up to any damage, and print the new id."""
    show(await harness.sessions.fork(await harness.sessions.resolve(session), at=at))


@command.command()
@click.argument("session")
@click.argument("words", nargs=-1, required=True, metavar="TITLE")
@_on_harness
async def rename(harness: Harness, session: str, words: Sequence[str]) -> None:
    """Give a session a title."""
    await harness.sessions.rename(await harness.sessions.resolve(session), " ".join(words))


@command.command()
@_session
@click.option(
    "--format",
    type=click.Choice(["markdown", "md", "jsonl"]),
    help="Default: markdown, or jsonl for FILE.jsonl.",
)
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="A new file. Default: stdout."
)
@_on_harness
async def export(harness: Harness, session: str | None, format: str | None, output: Path | None) -> int:
    """Write a session as Markdown or as JSON Lines."""
    log = await harness.sessions.load(await harness.sessions.resolve(session))
    if not log.events:
        log.whole()
    jsonl = format == "jsonl" if format else output is not None and output.suffix == ".jsonl"
    data = trajectory.export(log, "jsonl" if jsonl else "markdown")
    if output:
        try:
            _write_new(output, data)
        except OSError as error:
            raise SnaffleError(f"Cannot write {output}: {error.strerror}.") from None
    else:
        results().buffer.write(clean(data.decode()).encode() if results().isatty() else data)
        results().buffer.flush()
    return _status(log)


@command.command()
@click.argument("sessions", nargs=-1, required=True, metavar="SESSION...")
@_on_harness
async def delete(harness: Harness, sessions: Sequence[str]) -> None:
    """Delete sessions for good, with their subagents' and their chat history. It takes whole ids."""
    known = {info.id for info in await harness.sessions.list()}
    for id in sessions:
        if id not in known:  # The start of an id could name another session, once the one meant is gone.
            raise SnaffleError(f"To delete {await harness.sessions.resolve(id)}, give its whole id.")
    for id in await harness.sessions.delete(*sessions):
        say(f"Deleted {id}." if id in sessions else f"Deleted {id}, a subagent's.")


@command.command()
@_session
@click.option("--step", type=click.IntRange(1), metavar="N", help="As `show` numbers it. Default: the last.")
@_on_harness
async def request(harness: Harness, session: str | None, step: int | None) -> None:
    """Print the JSON body that the model was sent at a step, rebuilt from the log."""
    log = await harness.sessions.load(await harness.sessions.resolve(session))
    last = max((event.step for event in log.events if isinstance(event, StepStart)), default=0)
    if step is None or step > last:
        log.whole()
    sent = request_at(log.events, step or last or 1)
    try:
        body = harness.kernel.get(Llm).provider(sent.model).adapter.body(sent)
    except NoModel:
        say(f"The provider of {sent.model} is not loaded, so this is not in its wire format.", fg="yellow")
        parts = {"model": sent.model, "system": sent.system, "tools": sent.tools, "messages": sent.messages}
        body = msgspec.json.encode(parts)
    if results().isatty():
        show(clean(msgspec.json.format(body).decode()))
    else:
        results().buffer.write(body + b"\n")
        results().buffer.flush()


@command.command()
@_session
@common_options
def replay(options: Options, session: str | None) -> None:
    """Run a session's recorded replies against today's plugins, and show the results that differ.

    SESSION may also be an exported .jsonl file. No model is asked, but the tools really run: in an empty
    scratch folder, unless --workspace names one. The status is 1 if any result differs.
    """
    from snaffle.cli import approve
    from snaffle.testing import replaying

    source = click.get_current_context().get_parameter_source("workspace")
    workspace = None if source is click.core.ParameterSource.DEFAULT else options.workspace

    async def body() -> int:
        recording: str | Sequence[SessionEvent]
        if session and session.endswith(".jsonl"):
            recording = session
        else:
            async with options.open() as harness:
                recording = await harness.sessions.read(await harness.sessions.resolve(session))
        say(f"Replaying in {workspace or 'an empty scratch folder (--workspace names another)'}.", dim=True)
        settings: dict[str, Any] = attrs.asdict(options) | {"workspace": workspace}
        found = await replaying.replay(recording, plugins=[approve.apply], on_notice=show_notice, **settings)
        for difference in found.differences:
            for line in clean(f"{difference!r}\n").split("\n"):
                show(line, fg={"+": "green", "-": "red"}.get(line[:1]))
        show(f"{len(found.differences)} of {found.calls} tool results differ.")
        return FAILED if found.differences else DONE

    keep_stdout()
    run_command(body)


def _write_new(path: Path, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file:
            file.write(data)
    except OSError:
        path.unlink()  # A part of a log would pass for a shorter one.
        raise


def _format(event: SessionEvent, full: bool) -> str:
    entry = trajectory.describe(event)
    failed = isinstance(event, ToolResult) and event.is_error
    colour = "red" if failed else _COLOURS.get(event.source, "magenta")
    label = click.style(clean(f"{one_line(event.source):7} {event.type:17}"), fg=colour, dim=colour is None)
    parent = event.parent if isinstance(event, ToolCalled | ToolResult) else None
    headline = f"{entry.headline}, within {parent}" if parent else entry.headline
    nesting = "    " if parent else ""
    line = f"{event.seq:4}  {nesting}{label}  {clean(one_line(headline, 400))}".rstrip()
    body = entry.body
    if not full and len(body) > SHOWN and event.type != "prompt/snapshot":
        left_out = f"… {len(body) - SHOWN:,} more characters (--full shows them) …"
        body = f"{body[: SHOWN * 3 // 4]}\n{left_out}\n{body[-SHOWN // 4 :]}"
    gap = "\n" if isinstance(event, TurnStart) else ""
    return f"{gap}{line}\n{textwrap.indent(clean(body), nesting + ' ' * 8)}" if body else f"{gap}{line}"


def _split(values: Sequence[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]


def _check(names: Sequence[str], what: str, known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise SnaffleError(f'No event has the {what} "{name}".{suggest(name, sorted(known))}')


def _status(log: Log) -> int:
    if log.problem:
        complain(log.problem)
    return FAILED if log.problem else DONE


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
