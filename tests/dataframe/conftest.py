import dask
import pytest

import shuttle
from tests.support.clusters import LoopbackCluster
from tests.support.frames import wait_until_empty


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def cluster(store):
    with LoopbackCluster(workers=2) as cluster:
        shuttle.install(cluster.client, store=str(store))
        yield cluster
    wait_until_empty(store)


@pytest.fixture
def client(cluster):
    """The client that `compute()` and `persist()` use."""
    with cluster.client.as_current(), dask.config.set(scheduler=cluster.client):
        yield cluster.client
