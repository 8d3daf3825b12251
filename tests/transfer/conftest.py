import uuid

import pytest

from shuttle import storage
from tests.servers import FaultyProxy


@pytest.fixture
def url_in(request, tmp_path):
    """Gives the URL of a new folder in a kind of store."""
    made = []

    def new(kind):
        roots = {"disk": tmp_path, "memory": "memory://copies"}
        root = roots.get(kind) or request.getfixturevalue(f"{kind}_url")
        made.append(f"{root}/{uuid.uuid4().hex[:8]}")
        request.addfinalizer(lambda url=made[-1]: storage.remove_tree(storage.Location.parse(url)))
        return made[-1]

    return new


@pytest.fixture
def proxy(s3_server):
    with FaultyProxy(s3_server.endpoint) as proxy:
        yield proxy
