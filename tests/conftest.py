import pytest

from tests.support.servers import Processes, serve
from tests.support.stage import Stage, echo
from threadline import App


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "threadline.db")


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture
def app(stage):
    app = App()
    app.agent(stage.puppet)
    app.agent(echo)
    return app


@pytest.fixture
async def api(app, db):
    async with serve(app, db) as api:
        yield api


@pytest.fixture
async def processes(tmp_path):
    processes = Processes(tmp_path)
    yield processes
    await processes.close()
