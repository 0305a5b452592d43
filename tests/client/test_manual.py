"""What docs/python-client.md says."""

import asyncio
import re
import sys
import typing

import threadline
from tests.support.servers import ENVIRONMENT, ROOT


async def python(code, cwd=None):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-W", "error", "-c", code, cwd=cwd, env=ENVIRONMENT, stdout=pipe, stderr=pipe
    )
    out, err = await process.communicate()
    assert (process.returncode, err) == (0, b"")
    return out.decode()


async def test_the_example_runs(api, stage, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-client.md").read_text(), re.DOTALL)[1]
    running = asyncio.create_task(python(example.replace("http://127.0.0.1:8440", api.url), tmp_path))
    puppet = await stage.next("Hello")
    await puppet.say("Hi there")
    puppet.finish()
    assert (await running).splitlines()[-2:] == ["assistant: Hi there", "completed"]


async def test_the_client_loads_none_of_the_server():
    loaded = await python("import sys; from threadline import Client; print(*sys.modules)")
    assert {name.split(".")[1] for name in loaded.split() if name.startswith("threadline.")} == {"client", "core"}


async def test_what_a_client_hands_out_has_a_public_type(client):
    hints = typing.get_type_hints(threadline.ThreadView)
    assert type(client.thread(thread_id="t")) is threadline.ThreadHandle
    assert type(client.run(run_id="r")) is threadline.RunHandle
    assert (hints["pending"], hints["returned"]) == (list[threadline.PendingSend], list[threadline.ReturnedDraft])
