"""Each turn is a Temporal workflow of one activity. Temporal retries it, and the log says where to go on."""

# ruff: noqa: E402

import asyncio
import contextlib
import hashlib
import re
from datetime import timedelta
from typing import Any

import msgspec

from snaffle import aio
from snaffle.cluster.turn import Turn, TurnFailed, pack, unpack
from snaffle.kernel import ConfigError, NotReady, SnaffleError, Unloaded
from snaffle.services.agents import Reply
from snaffle.services.host import Notice
from snaffle.services.store import Damaged, NewerFormat, StoreError, check_id
from snaffle.support.extras import require
from snaffle.support.tracebacks import describe

require("temporal", "temporalio")

from temporalio import activity, workflow
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.converter import DataConverter
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, TemporalError
from temporalio.worker import Worker

QUEUE = "snaffle"
NAME = "snaffle.turn"
"""Of the workflow and of its activity."""

_BEAT = timedelta(seconds=1)
"""A cancellation comes back with a heartbeat's answer."""
_SILENCE = timedelta(seconds=10)
"""After this, a worker counts as dead."""
_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=10), maximum_attempts=100)
_LONGEST_PROMPT = 2_000_000
"""Bytes of JSON. Temporal's limit on a payload is 2 MiB."""


async def connect(address: str) -> Client:
    """The namespace, TLS and API key come from Temporal's own variables and config file."""
    try:
        settings = ClientConfig.load_client_connect_config()
        settings["target_host"] = address
        client = await Client.connect(**settings)
    except (RuntimeError, ValueError, TemporalError) as error:
        cause = re.search(r'message: "([^"]+)"', str(error))  # The SDK's text is a dump of nested structs.
        raise ConfigError(
            f"Cannot connect to Temporal at {address}: {cause[1] if cause else error}"
        ) from None
    await has_workers(client)  # Connecting does not show that the namespace is wrong.
    return client


async def run_turn(client: Client, turn: Turn, *, queue: str = QUEUE) -> Reply:
    """Have a worker take `turn`, or wait for the one that is at it. Cancelling the caller stops the turn."""
    argument = msgspec.to_builtins(turn)
    if DataConverter.default.payload_converter.to_payloads([argument])[0].ByteSize() > _LONGEST_PROMPT:
        raise SnaffleError("The prompt is over the 2 MB that Temporal carries. Put it in a file for a tool.")
    encoded = msgspec.json.encode(turn).decode().encode("ascii", "backslashreplace")
    id = f"snaffle/{check_id(turn.session)}/{hashlib.sha256(encoded).hexdigest()[:16]}"
    starting = asyncio.ensure_future(
        client.start_workflow(
            NAME,
            argument,
            id=id,
            task_queue=queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
    )
    try:
        return unpack(await (await asyncio.shield(starting)).result())
    except asyncio.CancelledError:
        with contextlib.suppress(TemporalError, TimeoutError):
            async with asyncio.timeout(_SILENCE.total_seconds()):
                handle = await starting
                await handle.cancel()
                await handle.result()
        raise
    except WorkflowFailureError as error:
        cause = getattr(error.cause, "cause", None) or error.cause
        if isinstance(cause, ApplicationError) and cause.details:
            raise TurnFailed(unpack(cause.details[0])) from None
        raise SnaffleError(getattr(cause, "message", str(cause))) from None
    except TemporalError as error:
        raise SnaffleError(f"Temporal: {error}") from None


async def has_workers(client: Client, queue: str = QUEUE) -> bool:
    """Say whether any has asked for work in the last few minutes."""
    request = DescribeTaskQueueRequest(namespace=client.namespace, task_queue=TaskQueue(name=queue))
    try:
        return bool((await client.workflow_service.describe_task_queue(request)).pollers)
    except TemporalError as error:
        raise ConfigError(f"Temporal: {error}") from None


@workflow.defn(name=NAME, sandboxed=False)
class TurnWorkflow:
    """Runs the one activity that takes a turn, again on another worker if the first dies."""

    @workflow.run
    async def run(self, turn: dict[str, Any]) -> Any:
        return await workflow.execute_activity(
            NAME,
            turn,
            start_to_close_timeout=timedelta(days=7),
            heartbeat_timeout=_SILENCE,
            retry_policy=_RETRIES,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


def make_worker(
    client: Client, harness: aio.Harness, *, queue: str = QUEUE, concurrency: int = 16, grace: float = 20
) -> Worker:
    """On shutdown, turns get `grace` seconds to end, and are then left to another worker."""

    async def beat() -> None:
        while True:
            await harness.call(lambda _: None)  # A harness whose loop is blocked must not look alive.
            activity.heartbeat()
            await asyncio.sleep(_BEAT.total_seconds())

    async def failure(turn: dict[str, Any], error: Exception) -> ApplicationError:
        await harness.kernel.emit(Notice(f"Session {turn.get('session')}: {describe(error)}", "warning"))
        cause, details = error, []
        if isinstance(error, TurnFailed) and isinstance(error.__cause__, Exception):
            cause, details = error.__cause__, [pack(error.reply)]
        return ApplicationError(
            describe(error),
            *details,
            type=type(cause).__name__,
            non_retryable=not _passing(cause),
            category=ApplicationErrorCategory.BENIGN,  # Or the SDK would log it too, with a traceback.
        )

    @activity.defn(name=NAME)
    async def take(turn: dict[str, Any]) -> Any:
        beating = asyncio.create_task(beat())
        try:
            return pack(await harness.call(msgspec.convert(turn, Turn).take))
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why and not (why.worker_shutdown or why.timed_out or why.not_found):
                raise
            raise await failure(turn, Unloaded("This worker has let go of the turn.")) from None
        except Exception as error:
            raise await failure(turn, error) from None
        finally:
            beating.cancel()

    return Worker(
        client,
        task_queue=queue,
        workflows=[TurnWorkflow],
        activities=[take],
        max_concurrent_activities=concurrency,
        max_heartbeat_throttle_interval=_BEAT,
        graceful_shutdown_timeout=timedelta(seconds=grace),
    )


def _passing(error: Exception) -> bool:
    """A model's errors are not, as the row `retry` has already tried again."""
    return isinstance(error, StoreError | Unloaded | NotReady) and not isinstance(
        error, Damaged | NewerFormat
    )
