"""The agent that answers when the server has been given no other, so that it can be tried with no key."""

import asyncio
import re
from collections.abc import AsyncIterator

from threadline.runtime.run import Run

_WORD_SECONDS = 0.04
_QUOTE_LENGTH = 200
_ANSWER = """\
I am Threadline's **demo agent**: a script, not a model. This is turn {turn}, and you said:

> {quote}

I write slowly so that you can try these while I do:

1. Close this client and open the thread again. The answer goes on without you.
2. Send another message. It waits in the queue.
3. Use *send now*. This answer stops where it is, and the new one starts.

For a real model, serve with `--model NAME --model-url URL`."""


async def demo(run: Run) -> AsyncIterator[str]:
    turn = sum(message.role == "user" for message in await run.history())
    quote = " ".join(run.input.text.split())[:_QUOTE_LENGTH]
    for word in re.findall(r"\S+\s*", _ANSWER.format(turn=turn, quote=quote)):
        yield word
        await asyncio.sleep(_WORD_SECONDS)
