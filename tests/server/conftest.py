import shutil
from contextlib import ExitStack
from functools import cache

import pytest
from tests.server.guarded import Fitted, Host

import gmlaas

VICTIMS = {"node": "victim", "link": "link_victim", "graph": "graph_victim"}


@pytest.fixture(scope="session")
def fit_for(request, tmp_path_factory):
    """The handwritten digits as nodes, as links or as whole graphs, with `guard` or `decoy` fitted."""

    @cache
    def fit(task, defense="guard"):
        folder = tmp_path_factory.mktemp(defense) / task
        shutil.copytree(request.getfixturevalue(VICTIMS[task]), folder)
        gmlaas.defend(folder, defense, seed=0, device="cpu")
        return Fitted(folder, defense)

    return fit


@pytest.fixture
def host():
    """Starts services, and closes them afterwards."""
    with ExitStack() as stack:

        def start(fitted, policy=None, **settings):
            stack.callback((started := Host(fitted, policy or {}, settings)).close)
            return started

        yield start
