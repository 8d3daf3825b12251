import socket
import uuid

import dask
import pytest

from shuttle.storage import Location, make_folder, remove_tree
from tests.servers import FaultyProxy


@pytest.fixture
def disk_url(tmp_path):
    return str(tmp_path)


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}/folder"


@pytest.fixture(params=["disk", "s3", "hdfs", "webhdfs", "memory"])
def folder(request):
    """An empty folder, in each kind of store."""
    location = Location.parse(request.getfixturevalue(f"{request.param}_url"))
    make_folder(location)
    yield location
    remove_tree(location)


@pytest.fixture
def proxy(s3_server):
    with FaultyProxy(s3_server.endpoint) as proxy, dask.config.set({"shuttle.storage.retries": 3}):
        yield proxy


@pytest.fixture
def bucket(s3_url, proxy):
    """An empty bucket behind `proxy`."""
    yield Location.parse(s3_url, {"endpoint_url": proxy.url})
    remove_tree(Location.parse(s3_url))


@pytest.fixture
def dead_address():
    """`host:port` of a socket of ours that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
