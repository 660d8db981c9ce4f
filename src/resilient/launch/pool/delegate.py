"""Drives a launcher's `Member` with real sockets, storage and time, on a thread of its own.

So the host gives signs of life even while the launcher waits for an import or for its terminal.
"""

import asyncio
import contextlib
import queue
import socket
import time

from resilient.errors import OutageError, RefusedError
from resilient.launch.pool.links import Links
from resilient.protocol import limits
from resilient.protocol.membership import records as the
from resilient.protocol.membership.member import Member
from resilient.store import threads
from resilient.store.pool import Pool


class Delegate:
    def __init__(self, member: Member, pool: Pool, secret: str, listener: socket.socket) -> None:
        # The effects that are the launcher's to carry out, and any error that ends it.
        self.orders: queue.SimpleQueue[the.Effect | BaseException] = queue.SimpleQueue()
        self._member, self._pool = member, pool
        self._loop = asyncio.new_event_loop()
        self._links = Links(secret, self._handle)
        self._exit: the.Exit | None = None
        serving = threads.start(
            lambda: self._loop.run_until_complete(self._serve(listener)), "pool"
        )
        serving.add_done_callback(
            lambda _: self.orders.put(serving.exception() or serving.result())
        )

    def post(self, event: the.Event) -> None:
        """Safe from any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._handle, event)

    async def _serve(self, listener: socket.socket) -> the.Exit:
        server = await self._links.serve(listener)
        while not self._exit:
            self._handle(the.Tick())
            await asyncio.sleep(limits.TICK)
        await self._links.flush()
        server.close()
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return self._exit

    def _handle(self, event: the.Event) -> None:
        try:
            for effect in self._member.handle(event, time.monotonic()):
                self._carry_out(effect)
        except Exception as error:  # A bug of ours must end the launcher, and not just this call.
            self.orders.put(error)

    def _carry_out(self, effect: the.Effect) -> None:
        match effect:
            case the.Send():
                self._links.send(effect.address, effect.message)
            case the.Look() | the.Create():
                threads.start(lambda: self._work(effect), "pool-storage")
            case the.Exit():
                self._exit = effect
            case _:
                self.orders.put(effect)

    def _work(self, job: the.Look | the.Create) -> None:
        try:
            self.post(self._pool.run(job))
        except (OutageError, RefusedError) as error:
            self.post(the.Seen(job, failure=str(error)))
        except Exception as error:
            self.orders.put(error)
