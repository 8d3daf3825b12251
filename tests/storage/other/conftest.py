import uuid

import dask
import fsspec.config
import pytest

from shuttle.storage import Location, make_folder
from tests.servers import UnavailableError, other


def _without_login(url):
    login = {"username": other.USER, "password": other.PASSWORD}
    if url.startswith("sftp:"):
        login["host_key_policy"] = "auto_add"
    return url.replace(f"{other.USER}:{other.PASSWORD}@", ""), login


@pytest.fixture(autouse=True)
def own_settings(tmp_path_factory, monkeypatch):
    """None of the user's SSH keys, and nothing that looks for Google's own servers."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    with dask.config.set({"shuttle.storage.retries": 2}):
        yield


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """The folder on disk that the SFTP and FTP servers show."""
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def sftp(served):
    with other.sftp_server(served) as url:
        yield _without_login(url)


@pytest.fixture(scope="session")
def old_sftp(served):
    with other.sftp_server(served, renames_over=False) as url:
        yield _without_login(url)


@pytest.fixture(scope="session")
def ftp(served):
    with other.ftp_server(served) as url:
        yield _without_login(url)


@pytest.fixture(scope="session")
def old_ftp(served):
    with other.ftp_server(served, modern=False) as url:
        yield _without_login(url)


@pytest.fixture(scope="session")
def gcs():
    with other.gcs_server() as options:
        yield "gs://bucket", options


@pytest.fixture(scope="session")
def azure():
    import adlfs

    try:
        with other.azure_server() as options:
            adlfs.AzureBlobFileSystem(**options).mkdir("container")
            yield "az://container", options
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def new_folder(request, monkeypatch):
    """Gives the URL of an empty folder on the server of that name, which fsspec's config finds."""

    def new(server):
        root, options = request.getfixturevalue(server)
        monkeypatch.setitem(fsspec.config.conf, root.partition(":")[0], options)
        url = f"{root}/{uuid.uuid4().hex}"
        make_folder(Location.parse(url))
        return url

    return new
