"""A reader of server-sent events that costs far less than the server that it measures."""

import asyncio
from urllib.parse import urlsplit

import httptools


class _Reader(asyncio.Protocol):
    def __init__(self, on_data):
        self.ended = asyncio.get_running_loop().create_future()
        self._on_data = on_data
        self._parser = httptools.HttpResponseParser(self)
        self._rest = b""

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        self.on_message_complete()

    def on_body(self, body):
        *frames, self._rest = (self._rest + body).split(b"\n\n")
        for frame in frames:
            if frame.startswith(b"event: data\ndata:"):
                self._on_data(frame[17:].partition(b"\n")[0])

    def on_message_complete(self):
        if not self.ended.done():
            self.ended.set_result(self._parser.get_status_code())


async def follow(url, on_data):
    """Calls `on_data` with the payload of each `data` frame, until the stream ends."""
    parts = urlsplit(url)
    transport, reader = await asyncio.get_running_loop().create_connection(
        lambda: _Reader(on_data), parts.hostname, parts.port
    )
    try:
        transport.write(f"GET {parts.path}?{parts.query} HTTP/1.1\r\nhost: {parts.netloc}\r\n\r\n".encode())
        status = await reader.ended
    finally:
        transport.abort()
    assert status == 200, f"{url} answered {status}"
