"""A pytest plugin that runs Dask's own tests, as installed, through shuttle.

    python -m pytest -p tests.dask_suite                  # the files in `MODULES`
    python -m pytest -p tests.dask_suite --pyargs dask.array.tests.test_reshape

Tests get "shuttle" in place of Dask's methods, and a cluster for each graph that has a shuffle.
"""

import gc
import importlib.util
import inspect
import re
from collections import Counter
from types import CodeType

import dask
import pytest
from dask.base import named_schedulers

import shuttle
import tests.conftest  # noqa: F401 (for the environment that it sets)
from shuttle.graphs.coordinator import GraphShuffles
from shuttle.graphs.tasks import Barrier
from tests.support.clusters import LoopbackCluster

MODULES = [
    "dask.array.tests.test_rechunk",
    "dask.dataframe.tests.test_shuffle",
    "dask.dataframe.tests.test_multi",
    "dask.dataframe.dask_expr.tests.test_shuffle",
    "dask.dataframe.dask_expr.tests.test_merge",
]
_METHODS = "tasks", "disk"
_STARTS_ITS_OWN = re.compile(r"gen_cluster|Cluster\(|Client\(|\bcluster\(|ProcessPoolExecutor")
_QUIET = {
    "distributed.scheduler.validate": False,
    "distributed.worker.validate": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_shuffles = Counter()  # how many each test has opened


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    for mark in (
        "slow",
        "gpu",
        "network",
        "skip_with_pyarrow_strings",
        "xfail_with_pyarrow_strings",
    ):
        config.addinivalue_line("markers", mark)
    config.option.timeout = 0  # one test may run hundreds of joins
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [spec.origin for spec in map(importlib.util.find_spec, MODULES) if spec]


def pytest_collection_modifyitems(items):
    for item in items:
        if _STARTS_ITS_OWN.search(inspect.getsource(item.function)):
            item.add_marker(pytest.mark.skip(reason="it starts processes or a cluster of its own"))
        item.function.__code__ = _with_our_method(item.function.__code__)
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        for name, value in parameters.items():
            if isinstance(value, str) and value in _METHODS:
                parameters[name] = "shuttle"
                if value == "disk":
                    item.add_marker(pytest.mark.skip(reason='it would repeat the one for "tasks"'))


def _with_our_method(constant):
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_with_our_method(constant.co_consts))
    if isinstance(constant, tuple):
        return tuple(map(_with_our_method, constant))
    return "shuttle" if isinstance(constant, str) and constant in _METHODS else constant


@pytest.fixture(scope="session")
def shuttle_client(tmp_path_factory):
    with dask.config.set(_QUIET), LoopbackCluster(workers=2) as cluster:
        shuttle.install(cluster.client, store=str(tmp_path_factory.mktemp("store")))
        gc.freeze()
        yield cluster.client


@pytest.fixture(autouse=True)
def through_shuttle(shuttle_client, monkeypatch, request):
    begin = GraphShuffles.begin

    def counted(*args):
        _shuffles[request.node.nodeid] += 1
        return begin(*args)

    def get(graph, keys, **options):
        tasks = graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph
        if any(isinstance(task, Barrier) for task in tasks.values()):
            with dask.config.set({"dask-expr-no-serialize": False}):  # it expects no cluster
                return shuttle_client.get(graph, keys)
        return dask.get(tasks, keys, **options)  # which is far quicker

    monkeypatch.setattr(GraphShuffles, "begin", counted)
    for name in named_schedulers:
        monkeypatch.setitem(named_schedulers, name, get)
    methods = {"dataframe.shuffle.method": "shuttle", "array.rechunk.method": "shuttle"}
    with dask.config.set(methods, scheduler="sync"):
        yield


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"{len(_shuffles)} tests opened {_shuffles.total()} shuffles")
