"""Short ways to run one agent under `Harness`."""

from threadline import App
from threadline.testing import Harness


def harness_for(agent, *others):
    app = App()
    for each in (agent, *others):
        app.agent(each)
    return Harness(app)


async def run_to_end(agent, *crashes):
    async with harness_for(agent) as harness:
        for crash in crashes:
            harness.crash(**crash)
        return await harness.send("Hi")


async def nothing():
    pass


async def replay(run):
    """Under `Harness` this ends at once, in a new attempt."""
    await run.sleep(60)


class Runs:
    """Tells an agent which generation it is: 0 for the original run, and 1 for its retry."""

    def __init__(self):
        self.ids = []

    def harness(self, agent):
        async def counted(run):
            self.ids += [] if run.id in self.ids else [run.id]
            return await agent(run)

        return harness_for(counted)

    @property
    def generation(self):
        return len(self.ids) - 1
