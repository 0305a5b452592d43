import contextlib
import gc
import os
import re

import pytest

from tests.support.browser import find_chromium, launch
from tests.support.node import Node, install_packages
from tests.support.postgres import Cluster, Missing
from tests.support.proxy import Proxy
from tests.support.servers import Processes, serve
from tests.support.stage import Stage, echo
from threadline import App
from threadline.core.limits import Limits

MISSING = "Missing: "


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):  # Once, before xdist starts its workers.
        install_packages(say=print)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """Ends with one line that names all that the skipped tests need."""
    yield
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    if reasons := [reason.partition(MISSING)[2] for reason in reasons if MISSING in reason]:
        packages, needs = set(), set()
        for reason in reasons:
            if command := re.search(r"`apt-get install (.+?)`", reason):
                packages.update(command[1].split())
            else:
                needs.add(reason.removeprefix("These tests need ").removesuffix("."))
        if packages:
            needs.add(f"`apt-get install {' '.join(sorted(packages))}`")
        terminalreporter.line(f"Skipped {len(reasons)}, which need {', and '.join(sorted(needs))}.", yellow=True)


def pytest_collection_finish():
    """Every framework has been imported by now, and each full collection would walk all of them."""
    gc.freeze()
    gc.set_threshold(20_000, 5, 20)


@contextlib.contextmanager
def needing_binaries():
    try:
        yield
    except Missing as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{MISSING}{missing}")


@pytest.fixture(scope="session")
def cluster():
    with needing_binaries():
        cluster = Cluster()
    try:
        # Syncing each new schema would double a test's cost. The campaign, which cuts the power, has its own cluster.
        cluster.start("-c", "fsync=off")
        yield cluster
    finally:
        cluster.remove()


@pytest.fixture
def pooled_db(cluster):
    with needing_binaries(), cluster.pooler() as port:
        yield cluster.new_url(port)


@pytest.fixture
def sqlite_db(tmp_path):
    return str(tmp_path / "threadline.db")


@pytest.fixture
def postgres_db(cluster):
    return cluster.new_url()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    """Whatever uses a database is thereby the contract suite, and runs on both stores."""
    return request.getfixturevalue(f"{request.param}_db")


def only_on(store):
    return pytest.mark.parametrize("db", [store], indirect=True)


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
def limits():
    return Limits()


def limited(**chosen):
    return pytest.mark.parametrize("limits", [Limits(**chosen)], ids=["limited"])


@pytest.fixture
async def api(app, db, limits):
    async with serve(app, db, limits=limits) as api:
        yield api


@pytest.fixture
async def processes(tmp_path):
    processes = Processes(tmp_path)
    yield processes
    await processes.close()


@pytest.fixture
async def node():
    with needing_binaries():
        node = Node()
    yield node
    await node.close()


@pytest.fixture
async def proxy(api):
    async with Proxy(api.port) as proxy:
        yield proxy


@pytest.fixture
async def chromium():
    with needing_binaries():
        path = find_chromium()
    async with launch(path) as browser:
        yield browser


@pytest.fixture
async def browser(chromium):
    """A fresh profile. Its pages are tabs that share storage."""
    async with await chromium.new_context() as context:
        yield context
