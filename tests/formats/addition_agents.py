"""The app that `additions.py` runs. Stored steps are matched against it, so its steps must stay as they are."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from tests.support.agents import gate, note
from tests.support.stage import echo
from threadline import App, Caller, ToolDenied, ToolOutcomeUnknown, partial_output, tool

FIFTY_YEARS_SECONDS = 50 * 365 * 86400
LONG_TEXT = "All work and no play. " * 12_000
# Its notices are stored under a digest of this URL, so it has no port. Tests name their own server as the proxy.
WEBHOOK = "http://receiver.test/events"


def authenticate(request):
    """A caller's token is their id."""
    user = request.headers["authorization"].removeprefix("Bearer ")
    if user == "root":
        return Caller(user, is_operator=True)
    return Caller(user, {"plan": "gold"}, "shop", is_operator=user == "operator")


app = App(authenticate=authenticate)
app.agent(echo)
app.webhook(WEBHOOK, secret="whsec_c2VjcmV0", types=["feedback.given"])
app.schedule("in-code", cron="@yearly", timezone="Europe/Paris", agent=echo, text="Happy new year")


@app.on_run_event(types=["request.closed"])
async def hook(event):
    if event["thread_id"] == "approving":
        if not Path("upgraded").exists():
            raise ConnectionError
        note(f"hook: {event.get('approved')}")


@app.agent
async def counting(run):
    count = await run.get_state("count", 0) + 1
    run.set_state("count", count)
    await run.add_usage(model="small", tokens=3, cost=0.25)
    await run.write(f"{count} {run.claims['plan']}")


@app.agent
async def verbose(run):
    await run.write(LONG_TEXT)


@dataclass
class Pickup:
    parcels: int


@tool(approval=True, editable=True)
async def refund(amount: int):
    note(f"refunded {amount}")
    return amount


@app.agent
async def approving(run):
    amounts = [await run.call(refund, {"amount": 100})]
    try:
        await run.call(refund, {"amount": 200})
    except ToolDenied:
        amounts.append(None)
    pickup = await run.ask("How many?", returns=Pickup, key="pickup", timeout_seconds=FIFTY_YEARS_SECONDS)
    amounts.append(await run.call(refund, {"amount": 300}, timeout_seconds=FIFTY_YEARS_SECONDS))
    return [amounts, pickup.parcels, run.claims]


@app.agent
async def receiving(run):
    try:
        await run.receive("never", timeout_seconds=0)
    except TimeoutError:
        return [await run.receive(name) for name in ("received", "awaited", "kept")]


@tool
async def charge(thread):
    note(f"charged {thread}")
    return "paid"


def book(thread):
    if not (Path("upgraded").exists() or Path(f"{thread}-mended").exists()):
        raise LookupError("No van.")
    note(f"booked {thread}")


@app.agent
async def ordering(run):
    thread = run.input.text
    await run.add_usage(orders=1)
    await run.call(charge, {"thread": thread})
    await run.step(book, thread, retries=1)
    return await run.ask("Anything else?")


def reserve():
    note("reserving")
    raise KeyError("tea")


@tool
async def ship():
    note("shipping")
    await gate("upgraded")


@app.agent
async def eventful(run):
    """Its retry inherits a call with each fate."""
    seen = [await run.call(refund, {"amount": 1})]
    try:
        await run.call(refund, {"amount": 2})
    except ToolDenied:
        seen.append("denied")
    try:
        await run.step(reserve)
    except KeyError:
        seen.append(await run.step(str, "handled"))
    seen += [message.text for message in await run.steering()]
    await run.step(note, "went on")
    try:
        await run.call(ship)
    except ToolOutcomeUnknown:
        seen.append("unknown")
    return [*seen, await run.ask("Anything else?")]


@app.agent
async def delegating(run):
    return await run.spawn(ordering, run.input.text)


@app.agent
async def continuing(run):
    async def compose():
        run.set_state("stage", "composing")
        if not partial_output():
            await run.write("Once ")
        await gate("upgraded")
        await run.write("more.")

    await run.step(compose, on_cut="continue")
    return await run.get_state("stage")


@app.agent(max_active=1, max_active_per_user=1, rate="100/s")
async def limited(run):
    await run.write("Placed. ")
    await gate("upgraded")
    return run.thread_id


@app.agent(internal=True)
async def child(run):
    if run.input.text == "ask":
        return await run.ask("Go on?")
    await run.post("From the child.", author="Child")
    return "posted"


@app.agent
async def parent(run):
    return await run.spawn(child, run.input.text)


@app.agent
async def patient(run):
    for _ in range(3):
        await asyncio.sleep(0.001)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            await asyncio.Event().wait()
    async with asyncio.timeout(FIFTY_YEARS_SECONDS):
        return await run.ask("Ready?")
