"""A TCP proxy that fails on demand."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, port):
        self.url = None
        self.cut_when = lambda data: False  # Asked about each chunk from the server, before it is passed on.
        self.cuts = 0
        self._port = port
        self._writers = set()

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

    async def _connect(self, from_client, to_client):
        with contextlib.closing(to_client), contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers |= {to_client, to_server}
            await asyncio.gather(self._pass(from_client, to_server, False), self._pass(from_server, to_client, True))

    async def _pass(self, reader, writer, from_server):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if from_server and self.cut_when(data):
                    self.cut()
                    return
                writer.write(data)
                await writer.drain()
