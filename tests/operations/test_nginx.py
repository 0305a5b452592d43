"""The manual's configuration in real nginx, with compression on and an idle timeout shorter than the tool's silence."""

import asyncio
import contextlib
import shutil

import httpx2
import pytest

from tests.conftest import needing_binaries, only_on
from tests.support.api import Api, streamed_text, until
from tests.support.postgres import Missing
from tests.support.servers import ROOT, free_port, serve
from tests.support.socket import connect
from tests.support.tokens import bearer
from threadline.settings import Access


@pytest.fixture
async def behind_nginx(app, db, tmp_path):
    with needing_binaries():
        if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
            raise Missing("nginx is not installed: `apt-get install nginx-light`.")
    async with serve(app, db, long_poll_seconds=0.2, access=Access(token="t")) as direct:
        port = free_port()
        site = (ROOT / "deploy/nginx.conf").read_text().replace("8440", str(direct.port)).replace("60s", "1500ms")
        temporary = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        http = f"{temporary} access_log off; gzip on; gzip_types *;\n" + site.replace("8080", f"127.0.0.1:{port}")
        (tmp_path / "nginx.conf").write_text(f"daemon off; master_process off; pid pid; events {{}} http {{ {http} }}")
        process = await asyncio.create_subprocess_exec(nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")

        async def answers():
            with contextlib.suppress(httpx2.ConnectError):
                return await api.http.get("/healthz")

        try:
            async with Api(f"http://127.0.0.1:{port}", **bearer("t")) as api:
                await until(answers)
                yield api
        finally:
            process.kill()
            await process.wait()


@only_on("sqlite")
async def test_a_run_streams_through_a_long_silence_over_sse_and_the_socket(behind_nginx, stage):
    api = behind_nginx
    run = await api.send("go")
    puppet, path = await stage.next(), f"/v1/runs/{run}/events"
    async with api.follow(path) as follower, connect(api, "t", origin=api.url, ping_interval=None) as socket:
        await puppet.say("one ")
        await follower.until("part.delta")  # So nginx is not buffering.
        for _ in range(12):
            await socket.receive("heartbeat")
        await socket.send("subscribe", id=1, path=path)
        await puppet.say("two")
        puppet.finish()
        frames = [await socket.receive("events")]
        while not frames[-1]["closed"]:
            frames.append(await socket.receive("events"))

        assert [event for frame in frames for event in frame["events"]] == await follower.to_end()
        assert streamed_text(follower.events) == "one two"
