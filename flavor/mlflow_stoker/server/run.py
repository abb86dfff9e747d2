"""Runs the server: listen first, load meanwhile, and drain on SIGTERM."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from ..errors import SettingsError
from ..logs import logger
from ..tasks.scorer import Scorer
from .app import App


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SettingsError(f"Cannot listen on {host}:{port}: {reason}. Try another.") from None
    # Connections inherit this. Without it a response's body waits for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    load: Callable[[], Scorer],
    listener: socket.socket,
    *,
    api_key: str | None,
    stalled_after: float,
) -> None:
    """Returns once the requests in progress at SIGTERM have been answered. Raises what `load`
    raises."""
    app = App(api_key=api_key, stalled_after=stalled_after)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", timeout_keep_alive=75))
    failures: list[BaseException] = []

    def start(loop: asyncio.AbstractEventLoop) -> None:
        try:
            scorer = load()
            # Each call of /invocations waits on a thread. They start as they are needed.
            loop.set_default_executor(ThreadPoolExecutor(10**5))
            app.attach(scorer)
            logger.info("Serving on http://%s:%d", *listener.getsockname()[:2])
        except BaseException as error:
            failures.append(error)
            server.should_exit = True

    async def main() -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=start, args=[loop], name="stoker-load", daemon=True).start()
        await server.serve([listener])

    # uvicorn raises the signal again after draining, which would skip the clean-up below.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    asyncio.run(main())
    if failures:
        raise failures[0]
    if not app.service.loaded:
        os._exit(0)  # a thread inside torch cannot be stopped, and aborts an orderly exit
    app.service.scorer.close()
