"""What every framework's scripted model and tools do. They keep their counts in files, which outlive a process.

The user's message is the script. Each word is one reply of the model: a tool to call, several joined by `+`, or
`stall`, which writes a little and waits for the file `open`. After the last word, the model reports the tools' results.
"""

import json
from pathlib import Path

from tests.support.agents import gate, note
from threadline import App
from threadline.testing import Harness

# Each of these frameworks would otherwise report to its maker.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
}


async def reply(prompt):
    """`prompt` is a list of `[kind, value]`. Yields `reasoning`, `text` and `calls` in the same form."""
    _note_request(prompt)
    start = max(place for place, (kind, _) in enumerate(prompt) if kind == "user")
    done = sum(kind == "result" for kind, _ in prompt[start:])
    for word in prompt[start][1].split():
        if word == "stall":
            if done == 0:
                yield "text", "Partial "
                await gate("open")
        elif (done := done - len(word.split("+"))) < 0:
            yield "reasoning", "Hmm."
            yield "text", "Checking. "
            # Some servers number the calls of each reply from the start, so an id is not unique in a run.
            yield "calls", [(f"call_{place}", name, {"order": "7"}) for place, name in enumerate(word.split("+"))]
            return
    yield "text", "Done: "
    yield "text", " / ".join(value for kind, value in prompt[start:] if kind == "result")


def _note_request(prompt):
    note("model")
    with Path("prompts").open("a") as file:
        print(json.dumps(prompt), file=file)


def prompts():
    return [json.loads(line) for line in Path("prompts").read_text().splitlines()]


def effects():
    return Path("effects").read_text().splitlines()


def calls(run):
    return [(part["name"], part["status"]) for part in run.parts if part["type"] == "tool"]


def harness_for(agent):
    app = App()
    app.agent(agent)
    return Harness(app)


def look_up(order: str) -> str:
    """Finds an order."""
    note("look_up")
    return f"found {order}"


async def charge(order: str) -> str:
    """Takes a payment, slowly."""
    note("charge")
    await gate("open")
    return "charged"


async def search(order: str) -> str:
    """Is declared repeatable."""
    note("search")
    return "searched"


async def refund(order: str) -> str:
    """Needs approval."""
    note("refund")
    return "refunded"
