"""Records the fixtures of a new format: uv run python -m tests.formats.record

Those of a released format are never recorded again.
"""

import asyncio
import hashlib
import json
import re
import sys

from benchmarks.machine import new_cluster, new_processes
from tests.support.api import until
from tests.support.database import ask
from tests.support.servers import ROOT, run_cli
from tests.support.streams import producer
from threadline.store.schema import MIGRATIONS

AGENTS = "tests.formats.agents:app"
FILE = b"attached"
SHA256 = hashlib.sha256(FILE).hexdigest()
FIRST_SEND = {"id": "c1", "type": "send", "parts": [{"type": "text", "text": "é \x00 " * 5}]}
FIRST_SEND["parts"].append({"type": "file", "sha256": SHA256, "media_type": "text/plain"})
READS = [
    *(f"/v1/threads/{thread}{rest}" for thread in ("finished", "waiting") for rest in ("", "/events")),
    *("/v1/runs?thread_id=finished", "/v1/threads/finished/commands/c1", "/v1/stream/s"),
]


async def fill(processes, db):
    """Leaves the database as `kill -9` does. Returns what a client read just before."""
    server = await processes.serve(AGENTS, "--db", db, "--lease", 1)
    api = server.api
    await api.http.put(f"/v1/files/{SHA256}", content=FILE)
    first = (await api.http.post("/v1/threads/finished/commands", json=FIRST_SEND)).json()
    await api.finish(first["run_id"])
    await api.finish((await api.command("regenerate", "finished", message_id=first["message_id"]))["run_id"])
    await api.command("update_thread", "finished", title="A title", metadata={"a": 1})
    await until(lambda: ask(db, "SELECT count(*) FROM blocks WHERE compressed = 1"))

    await api.wait_for(await api.send("go", "waiting", agent="waiting"), "run.waiting", kind="approval")
    await api.send("queued", "waiting", if_busy="queue")
    await api.wait_for(await api.send("go", "running", agent="running"), "part.delta")
    await api.wait_for(await api.send("go", "parent", agent="parent"), "run.waiting")
    await until(lambda: ask(db, "SELECT count(*) FROM runs WHERE agent = 'sleeper' AND status = 'waiting'"))
    await api.turn("a", "deleted")
    await api.http.delete("/v1/threads/deleted")
    await api.http.put("/v1/stream/s", json=[1])
    await api.http.post("/v1/stream/s", json=2, headers=producer(0))
    read = {path: (await api.http.get(path)).raise_for_status().json() for path in READS}
    await server.stop()
    return json.dumps(read, separators=(",", ":")) + "\n"


async def main():
    number = len(MIGRATIONS)
    folder = ROOT / f"tests/formats/{number}"
    if any(folder.glob("*")):
        sys.exit(f"Format {number} has its fixtures.")
    folder.mkdir(exist_ok=True)
    async with new_processes() as processes:
        db = str(processes.folder / "threadline.db")
        (folder / "sqlite.json").write_text(await fill(processes, db))
        assert (await run_cli("backup", folder / "sqlite.sqlite", "--db", db))[0] == 0
    with new_cluster() as cluster:
        async with new_processes() as processes:
            db = f"{cluster.new_url().partition('?')[0]}?schema=format_{number}"
            (folder / "postgres.json").write_text(await fill(processes, db))
        dump = cluster.run_tool("pg_dump", f"--schema=format_{number}", "--no-owner")
        # Lines that older versions of psql do not know.
        (folder / "postgres.sql").write_text(re.sub(r"(?m)^\\(un)?restrict .*\n", "", dump))


if __name__ == "__main__":
    asyncio.run(main())
