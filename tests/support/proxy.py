"""A TCP proxy that fails on demand."""

import asyncio
import contextlib
import itertools


class Proxy:
    """The predicates are asked about each chunk before it is passed on. WebSocket frames are shown unmasked."""

    def __init__(self, port):
        self.url = None
        self.cut_when = lambda data: False  # From the server.
        self.cut_request_when = lambda data: False  # From the client.
        self.rewrite = lambda data: data  # From the server. Keep the length.
        self.refusing = False
        self.cuts = 0
        self.connections = 0
        self.requests = []  # What clients sent, whether or not it got through.
        self._port = port
        self._writers = set()
        self._silent = set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()

    def cut(self):
        self.cuts += 1
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()

    def go_silent(self):
        """The connections that are open stay so, and carry nothing more. New ones work."""
        self._silent |= self._writers

    def count(self, text):
        return sum(request.count(text) for request in self.requests)

    async def _connect(self, from_client, to_client):
        self.connections += 1
        if self.refusing:
            to_client.transport.abort()
            return
        with contextlib.closing(to_client), contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers |= {to_client, to_server}
            await asyncio.gather(
                self._pass(self._requests(from_client), to_server), self._pass(self._responses(from_server), to_client)
            )

    async def _pass(self, chunks, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async for data, is_fatal in chunks:
                if is_fatal:
                    self.cut()
                    return
                if writer not in self._silent:
                    writer.write(data)
                    await writer.drain()

    async def _responses(self, reader):
        while data := await reader.read(65536):
            yield self.rewrite(data), self.cut_when(data)

    async def _requests(self, reader):
        is_socket = False
        while True:
            data, shown = await _read_frame(reader) if is_socket else [await reader.read(65536)] * 2
            if not data:
                return
            is_socket |= b"upgrade: websocket" in data.lower()
            self.requests.append(shown)
            yield data, self.cut_request_when(shown)


async def _read_frame(reader):
    """A client's WebSocket frame, and its payload."""
    head = await reader.readexactly(2)
    extended = await reader.readexactly({126: 2, 127: 8}.get(head[1] & 0x7F, 0))
    mask = await reader.readexactly(4)
    masked = await reader.readexactly(int.from_bytes(extended) if extended else head[1] & 0x7F)
    return head + extended + mask + masked, bytes(a ^ b for a, b in zip(masked, itertools.cycle(mask)))


def once(text):
    """A predicate that is true for the first chunk that holds `text`."""
    matches = itertools.count()
    return lambda data: text in data and next(matches) == 0
