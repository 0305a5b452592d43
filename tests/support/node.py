"""Running JavaScript: other people's clients and suites, and our own client."""

import asyncio
import shutil

from tests.support.postgres import Missing
from tests.support.servers import ENVIRONMENT, ROOT


def find_node():
    if not (node := shutil.which("node")) or not (ROOT / "node_modules").is_dir():
        raise Missing("These tests need Node 20 or later, and `npm ci` in the repository's root.")
    return node


class Node:
    """Starts Node processes in the repository's root, and ends those that a test leaves running."""

    def __init__(self):
        self._program = find_node()
        self._started = []

    async def start(self, *arguments, **environment):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(self._program, *map(str, arguments)),
            cwd=ROOT,
            env=ENVIRONMENT | {"NO_COLOR": "1"} | environment,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            limit=2**24,
        )
        self._started.append(process)
        return process

    async def run(self, *arguments, **environment):
        """Returns the standard output of a process that must succeed."""
        process = await self.start(*arguments, **environment)
        out, err = await process.communicate()
        assert process.returncode == 0, (out + err).decode()[-8000:]
        return out.decode()

    async def close(self):
        for process in self._started:
            if process.returncode is None:
                process.kill()
                await process.wait()
