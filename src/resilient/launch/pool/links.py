"""Messages between launchers, over TCP. Only those who know the pool's secret are heard.

A connection carries messages one way. The side that accepts it sends a random challenge. Each
message is then signed together with that challenge and its own number, so it can't be replayed.
"""

import asyncio
import contextlib
import hmac
import itertools
import resource
import secrets
import socket
import sys
from collections.abc import Callable

import msgspec

from resilient.cluster.network import host_of, port_of
from resilient.protocol import limits
from resilient.protocol.membership.records import Event, Gone, Message

_CHALLENGE_BYTES, _SIGNATURE_BYTES, _LENGTH_BYTES = 16, 32, 4
_LONGEST = 16 << 20
_FILES = 8192
_MOST_WAITING = 16  # Later messages replace earlier ones, so a full queue drops its oldest.
_SILENT = asyncio.TimeoutError, TimeoutError  # two classes, before Python 3.11


class Links:
    """Belongs to one event loop."""

    def __init__(self, secret: str, post: Callable[[Event], None]) -> None:
        self._secret, self._post = secret.encode(), post
        self._outgoing: dict[str, tuple[asyncio.Queue[bytes], asyncio.Task[None]]] = {}
        self._unproven: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        self._most_unproven = 0

    async def serve(self, listener: socket.socket) -> asyncio.AbstractServer:
        # A head has two connections for each host, and strangers must not use up the rest.
        files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = max(files, _FILES if most == resource.RLIM_INFINITY else min(_FILES, most))
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, most))
        self._most_unproven = min(files, _FILES) // 8
        return await asyncio.start_server(self._receive, sock=listener, backlog=self._most_unproven)

    def send(self, address: str, message: Message) -> None:
        if address not in self._outgoing:
            queue: asyncio.Queue[bytes] = asyncio.Queue()
            self._outgoing[address] = queue, asyncio.create_task(self._deliver(address, queue))
        queue = self._outgoing[address][0]
        if queue.qsize() >= _MOST_WAITING:
            queue.get_nowait()
        queue.put_nowait(msgspec.msgpack.encode(message))

    async def flush(self) -> None:
        """Gives the last messages a moment to leave."""
        limit = asyncio.get_running_loop().time() + limits.PING
        while asyncio.get_running_loop().time() < limit:
            await asyncio.sleep(0.01)
            if all(queue.empty() for queue, _ in self._outgoing.values()):
                return

    def _sign(self, challenge: bytes, number: int, content: bytes) -> bytes:
        return hmac.digest(self._secret, b"%b%d:%b" % (challenge, number, content), "sha256")

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def read(count: int) -> bytes:
            return await asyncio.wait_for(reader.readexactly(count), 2 * limits.SILENCE)

        writer.write(challenge := secrets.token_bytes(_CHALLENGE_BYTES))
        self._unproven[writer] = None
        if len(self._unproven) > self._most_unproven:
            del self._unproven[oldest := next(iter(self._unproven))]
            oldest.transport.abort()
        troubles = OSError, EOFError, msgspec.DecodeError, asyncio.CancelledError, *_SILENT
        with contextlib.closing(writer), contextlib.suppress(*troubles):
            for number in itertools.count():
                signature = await read(_SIGNATURE_BYTES)
                length = int.from_bytes(await read(_LENGTH_BYTES), "big")
                # The first message is empty, so a stranger can't make us hold any of its bytes.
                if length > (_LONGEST if number else 0):
                    break
                content = await read(length)
                if not hmac.compare_digest(signature, self._sign(challenge, number, content)):
                    break
                self._unproven.pop(writer, None)
                if number:
                    self._post(msgspec.msgpack.decode(content, type=Message))
        self._unproven.pop(writer, None)

    async def _deliver(self, address: str, queue: "asyncio.Queue[bytes]") -> None:
        """Ends at any trouble, and the next message dials again. Silence is for `Member` to see."""
        refused = False
        try:
            for _ in range(2):  # A launcher that dies closes this connection, and refuses the next.
                await self._connect_and_send(address, queue)
        except (OSError, EOFError, UnicodeError, *_SILENT) as error:
            refused = isinstance(error, ConnectionRefusedError)
        finally:
            del self._outgoing[address]
        if refused:
            self._post(Gone(address))

    async def _connect_and_send(self, address: str, queue: "asyncio.Queue[bytes]") -> None:
        """Returns when the other side closes the connection."""
        dialling = asyncio.open_connection(host_of(address), port_of(address))
        reader, writer = await asyncio.wait_for(dialling, limits.SILENCE)
        if sys.platform == "linux":  # After a cut, TCP would else retry at ever longer intervals.
            option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * limits.SILENCE)
            writer.get_extra_info("socket").setsockopt(*option)
        with contextlib.closing(writer):
            challenge = await asyncio.wait_for(reader.readexactly(_CHALLENGE_BYTES), limits.SILENCE)
            sending = asyncio.create_task(self._send_all(writer, challenge, queue))
            sending.add_done_callback(lambda _: writer.close())
            try:
                with contextlib.suppress(ConnectionError):
                    await reader.read(1)
                if sending.done():
                    raise EOFError
            finally:
                sending.cancel()
        await asyncio.sleep(limits.TICK)

    async def _send_all(
        self, writer: asyncio.StreamWriter, challenge: bytes, queue: "asyncio.Queue[bytes]"
    ) -> None:
        """Returns when there has been nothing to send for a while."""
        content = b""
        with contextlib.suppress(OSError, *_SILENT):
            for number in itertools.count():
                length = len(content).to_bytes(_LENGTH_BYTES, "big")
                writer.write(self._sign(challenge, number, content) + length + content)
                await writer.drain()
                content = await asyncio.wait_for(queue.get(), limits.SILENCE)
