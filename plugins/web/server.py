"""The socket, and Hypercorn's trio worker on each connection to it."""

import errno
import logging
import socket

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from snaffle.kernel import ConfigError, Context

ADDRESS = "127.0.0.1"


def listen(port: int) -> socket.socket:
    """Bind the loopback port, or say why that cannot be done."""
    try:
        return socket.create_server((ADDRESS, port))
    except OSError as error:
        why = "it is in use" if error.errno == errno.EADDRINUSE else "it is not allowed"
        raise ConfigError(
            f"Cannot listen on port {port}: {why}. Choose another with --port, or 0 for any free one."
        ) from None


async def serve(ctx: Context, listening: socket.socket, app: ASGIApp) -> None:
    """Not `hypercorn.trio.serve`, which one broken connection ends, and a stalled one keeps from ending."""
    config, worker = Config(), WorkerContext(None)
    config.errorlog = logging.getLogger("hypercorn.error")  # Or hypercorn adds a handler, and leaves it.
    config.include_server_header = False
    wrapped = ASGIWrapper(app)  # type: ignore[arg-type]

    async def hang_up(stream: trio.SocketStream) -> None:
        try:
            await trio.sleep_forever()
        finally:
            stream.socket.close()  # Hypercorn shields its writes, so nothing else would wake one.

    async def connection(stream: trio.SocketStream) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(hang_up, stream)
                await TCPServer(wrapped, config, worker, ConnectionState({}), stream).run()  # type: ignore[arg-type]
                nursery.cancel_scope.cancel()
        except Exception as error:
            if not ctx.closed:
                ctx.report(error, "connection")

    await trio.serve_listeners(connection, [trio.SocketListener(trio.socket.from_stdlib_socket(listening))])
