"""The threads on which a server's calls wait."""

import asyncio
import threading

from mlflow_stoker.server.loop import wide


def test_there_are_as_many_threads_as_calls_at_once_and_no_more():
    together, used = threading.Barrier(64, timeout=60), set()

    async def caller():
        await asyncio.to_thread(together.wait)
        for _ in range(50):
            used.add(await asyncio.to_thread(threading.current_thread))

    async def main():
        await asyncio.gather(*(caller() for _ in range(together.parties)))

    with asyncio.Runner(loop_factory=wide) as runner:
        runner.run(main())
    assert len(used) <= together.parties
    assert not any(thread.is_alive() for thread in used)
