"""An HTTP client that costs far less than the servers that it measures."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import httptools
import msgspec


class Connection(asyncio.Protocol):
    def __init__(self):
        self._parser = httptools.HttpResponseParser(self)
        self._ended = None

    async def request(self, method, target, body=b"", on_body=lambda body: None):
        self._ended, self._on_body = asyncio.get_running_loop().create_future(), on_body
        head = f"{method} {target} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        self._transport.write(head.encode() + body)
        assert (status := await self._ended) == 200, f"{target} answered {status}"

    async def post(self, target, value):
        await self.request("POST", target, msgspec.json.encode(value))

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        self.on_message_complete()

    def on_body(self, body):
        self._on_body(body)

    def on_message_complete(self):
        if self._ended and not self._ended.done():
            self._ended.set_result(self._parser.get_status_code())


@contextlib.asynccontextmanager
async def connect(url):
    parts = urlsplit(url)
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, parts.hostname, parts.port)
    try:
        yield connection
    finally:
        transport.abort()


async def follow(url, on_data):
    """Calls `on_data` with the payload of each `data` frame of a stream of server-sent events, until it ends."""
    rest = b""

    def on_body(body):
        nonlocal rest
        *frames, rest = (rest + body).split(b"\n\n")
        for frame in frames:
            if frame.startswith(b"event: data\ndata:"):
                on_data(frame[17:].partition(b"\n")[0])

    async with connect(url) as connection:
        await connection.request("GET", urlsplit(url)._replace(scheme="", netloc="").geturl(), on_body=on_body)
