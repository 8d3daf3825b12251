"""SFTP, FTP, GCS and Azure."""

import os
import random
import stat
from pathlib import Path

import paramiko
import pytest

import shuttle
from shuttle import storage
from shuttle.errors import InputError, StoreError, UsageError
from shuttle.sizes import MIB
from shuttle.storage import Location
from tests.servers import other
from tests.storage import test_every_store as every

SERVERS = ["sftp", "ftp", "gcs", "azure"]


def tree(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def on_disk(served, url):
    return served / url.rpartition("/")[2]


@pytest.mark.parametrize("server", SERVERS)
def test_the_rules_of_every_store_hold(new_folder, server):
    for check in (
        every.test_a_file_reads_back_whole_and_in_ranges,
        every.test_what_is_missing_cannot_be_read_but_can_be_listed_and_removed,
        every.test_removing_a_tree_spares_names_that_begin_alike,
        every.test_a_write_that_fails_keeps_the_old_file,
        every.test_a_cancelled_write_stops_and_leaves_nothing,
        every.test_folders_and_patterns_give_natural_order_without_markers,
        every.test_wrong_sizes_and_missing_parts_are_refused,
        every.test_checking_a_target_leaves_nothing_and_refuses_a_folder,
        lambda folder: every.test_a_short_read_is_an_error(folder, 1),
        lambda folder: every.test_a_short_read_is_an_error(folder, 9),
    ):
        check(Location.parse(new_folder(server)))


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_awkward_names_are_taken_literally(new_folder, server):
    every.test_awkward_names_are_taken_literally(Location.parse(new_folder(server)))


@pytest.mark.parametrize("server", [*SERVERS, "old_ftp"])
def test_a_folder_is_copied_there_and_back(new_folder, server, tmp_path):
    url, noise = new_folder(server), random.Random(0).randbytes
    files = {f"{n % 3}/file {n}": noise(n) for n in range(18)} | {"0/.large": noise(2 * MIB + 5)}
    for name, data in files.items():
        storage.put_file(Location.parse(tmp_path / "in" / name), [data])
    shuttle.copy(tmp_path / "in", f"{url}/first")
    shuttle.copy(f"{url}/first/0", f"{url}/second")
    shuttle.copy(url, tmp_path / "out", part_size=1)
    assert tree(tmp_path / "out/first") == files
    assert tree(tmp_path / "out/second") == tree(tmp_path / "in/0")


@pytest.mark.parametrize("server", SERVERS)
def test_a_sort_reads_and_writes_there(new_folder, server):
    lines = [b"%d\n" % n for n in range(30_000)]
    url = new_folder(server)
    folder = Location.parse(url)
    for part in range(3):
        storage.put_file(folder / f"in/{part}", [b"".join(lines[part::3])])
    shuttle.sort(f"{url}/in", f"{url}/out")
    assert storage.read_file(folder / "out") == b"".join(sorted(lines))
    assert every.names_in(folder) == ["in", "out"]


@pytest.mark.parametrize("server", ["old_sftp", "old_ftp"])
def test_a_file_is_replaced_where_a_rename_needs_a_free_name(new_folder, server, served):
    url = new_folder(server)
    for data in (b"old", b"newer"):
        storage.put_file(Location.parse(f"{url}/file"), [data])
        assert tree(on_disk(served, url)) == {"file": data}


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_a_changed_source_is_an_error_and_links_are_followed(new_folder, server, served):
    url = new_folder(server)
    (file := on_disk(served, url) / "file").write_bytes(b"first")
    file.with_name("link").symlink_to("file")
    file.with_name("broken").symlink_to("nowhere")
    sources = storage.find_sources(url)
    assert [(s.relative, s.read()) for s in sources] == [("file", b"first"), ("link", b"first")]
    file.write_bytes(b"other")
    os.utime(file, (1e9, 1e9))
    with pytest.raises(InputError, match="changed"):
        sources[0].read(1, 2)


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_a_sync_neither_deletes_nor_writes_behind_a_link(new_folder, server, served, tmp_path):
    url, outside = new_folder(server), on_disk(served, new_folder(server))
    (outside / "own").write_bytes(b"mine")
    for name in ("extra link", "folder"):
        (on_disk(served, url) / name).symlink_to(outside)
    storage.put_file(Location.parse(tmp_path / "in/folder/own"), [b"new"])
    assert shuttle.sync(tmp_path / "in", url, delete=True).deleted == 1
    assert tree(outside) == {"own": b"mine"}
    assert os.listdir(on_disk(served, url)) == ["folder"]
    assert tree(on_disk(served, url)) == {"folder/own": b"new"}

    (on_disk(served, url) / "unmounted").symlink_to("nowhere")
    storage.put_file(Location.parse(tmp_path / "in/unmounted/kept"), [b""])
    assert shuttle.sync(url, tmp_path / "in", delete=True).deleted == 0


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_a_connection_that_was_dropped_is_made_again(new_folder, server):
    file = Location.parse(new_folder(server)) / "file"
    storage.put_file(file, [b"data"])
    for files in file.store._idle:
        (files.client.get_transport() if server == "sftp" else files.ftp).sock.shutdown(2)
    assert storage.read_file(file) == b"data"


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_a_wrong_password_or_address_is_named_and_not_shown(new_folder, server, dead_address):
    url = new_folder(server)
    with pytest.raises(UsageError, match="Authentication failed") as error:
        storage.find_sources(url.replace("//", f"//{other.USER}:mistyped@"))
    assert "mistyped" not in str(error.value)
    with pytest.raises(StoreError, match=f"cannot reach {server}://{dead_address}"):
        storage.find_sources(f"{server}://user:secret@{dead_address}/in")


def test_an_ftp_refusal_is_not_taken_for_an_empty_folder(tmp_path):
    (tmp_path / "file").touch()
    with other.ftp_server(tmp_path, rights="er") as url, pytest.raises(InputError, match="550"):
        storage.list_files(Location.parse(url))
    refused = pytest.raises(storage.AccessError, match=r"write .*/new: 550 .*privileges")
    with other.ftp_server(tmp_path, rights="elr") as url, refused:
        storage.put_file(Location.parse(f"{url}/new"), [b"x"])


def test_sftp_keeps_private_files_private_and_a_replaced_files_mode(new_folder, served):
    url = new_folder("sftp")
    folder, disk = Location.parse(url), on_disk(served, url)
    storage.make_private_folder(folder / "own")
    storage.write_file(folder / "private", [b"x"])
    (disk / "shared").touch(0o640)
    storage.put_file(folder / "shared", [b"x"])
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in disk.iterdir()}
    assert modes == {"own": 0o700, "private": 0o600, "shared": 0o640}


def test_sftp_takes_only_a_host_whose_key_is_known(tmp_path):
    def know(key):
        keys = paramiko.HostKeys()
        keys.add(f"[{host}]:{port}", key.get_name(), key)
        keys.save(Path.home() / ".ssh/known_hosts")

    (tmp_path / "file").write_text("data")
    (Path.home() / ".ssh").mkdir()
    with other.sftp_server(tmp_path) as url:
        host, port = Location.parse(url).host.split(":")
        with pytest.raises(UsageError, match=r"its key is not in .*host_key_policy=auto_add"):
            storage.find_sources(url)
        with pytest.raises(UsageError, match="must be one of reject, warning, auto_add"):
            storage.find_sources(url, {"host_key_policy": "any"})
        know(paramiko.ECDSAKey.generate())
        with pytest.raises(UsageError, match="its key is not the one in"):
            storage.find_sources(url, {"host_key_policy": "auto_add"})
        with paramiko.Transport((host, int(port))) as transport:
            transport.start_client()
            know(transport.get_remote_server_key())
        assert [each.size for each in storage.find_sources(f"{url}/file")] == [4]


@pytest.mark.parametrize("tls", [True, "tls"])
def test_ftp_over_tls_logs_in_only_to_a_trusted_server(tmp_path, monkeypatch, tls):
    certificate = other.self_signed(tmp_path)
    with other.ftps_login(certificate, implicit=tls == "tls") as (url, heard):
        with pytest.raises(UsageError, match="certificate verify failed"):
            storage.find_sources(url, {"tls": tls})
        assert not heard
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with other.ftps_login(certificate, implicit=tls == "tls") as (url, heard):
        assert Location.parse(url, {"tls": tls}).store
        assert {f"PASS {other.PASSWORD}", "PROT P"} <= set(heard)


@pytest.mark.parametrize("end", ["success", "failed"])
def test_azure_keeps_a_staged_file_until_its_copy_has_ended(new_folder, end, monkeypatch):
    from azure.storage.blob.aio import BlobClient

    folder = Location.parse(new_folder("azure"))
    storage.put_file(folder / "staged", [b"data"])
    real, statuses = BlobClient.get_blob_properties, ["pending", end]

    async def slow_to_copy(blob, **options):  # the emulator copies at once
        found = await real(blob, **options)
        if blob.blob_name.endswith("/out") and statuses:
            found.copy.status = statuses.pop(0)
        return found

    monkeypatch.setattr(BlobClient, "get_blob_properties", slow_to_copy)
    if end == "failed":
        with pytest.raises(StoreError, match="its copy failed"):
            folder.store.rename(folder / "staged", folder / "out")
    else:
        folder.store.rename(folder / "staged", folder / "out")
    assert (statuses, "staged" in every.names_in(folder)) == ([], end == "failed")


def test_a_name_that_fsspec_would_cut_short_is_refused(new_folder):
    with pytest.raises(UsageError, match="fsspec takes that name for"):
        storage.put_file(Location.parse(new_folder("azure")) / "why?", [b"x"])


def test_a_sync_over_sftp_keeps_times_modes_and_privacy(new_folder, served, tmp_path):
    url, file = new_folder("sftp"), tmp_path / "file"
    file.write_bytes(b"data")
    file.chmod(0o700)
    os.utime(file, (1e9, 1e9))
    copy = on_disk(served, url) / "file"
    shuttle.sync(tmp_path, url)
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    reports = [shuttle.sync(tmp_path, url, preserve="times,mode") for _ in range(2)]
    assert [report.files for report in reports] == [1, 0]
    assert (stat.S_IMODE(copy.stat().st_mode), copy.stat().st_mtime) == (0o700, 1e9)
