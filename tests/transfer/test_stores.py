"""Copies and sorts between real stores."""

import itertools
import json
import os
import re
import time
import urllib.request

import pytest

import shuttle
from shuttle import storage
from shuttle.errors import InputError, ShuttleError, UsageError
from shuttle.sizes import GIB, MIB
from shuttle.storage import Location, Source
from shuttle.transfer.layout import plan_layout
from shuttle.transfer.mover import BufferPool
from shuttle.transfer.options import CopyOptions
from shuttle.transfer.outputs import CopyOutput
from shuttle.transfer.request import CopyRequest
from tests.transfer.support import contents, fill, noise, open_uploads

BIG = noise(11 * MIB)
PAIRS = [
    *itertools.product(["disk", "s3", "hdfs"], repeat=2),
    *[("webhdfs", "s3"), ("s3", "webhdfs"), ("memory", "disk"), ("disk", "memory")],
]


@pytest.mark.parametrize("origin, goal", PAIRS)
def test_a_tree_arrives_the_same(url_in, origin, goal):
    files = {"big": BIG, "empty": b"", "a/x": b"1", "b/x": b"2", "[a]*?#%20+ é..日本": b"odd"}
    source, target = fill(url_in(origin), files), url_in(goal)
    report = shuttle.copy(source, target, part_size=5)
    assert contents(target) == files
    assert (report.files, report.parts, report.bytes) == (5, 7, len(BIG) + 5)
    assert shuttle.copy(f"{source}/a", f"{target}/a", skip_existing=True).skipped == 1


@pytest.mark.parametrize("store", ["disk", "s3", "hdfs"])
def test_empty_tiny_and_large_files_join_and_split(url_in, store):
    parts = [b"tiny", b"", BIG, b"x", BIG[:100], b""]
    folder = fill(url_in(store), {f"in/part-{n * 3}": data for n, data in enumerate(parts)})
    shuttle.copy(f"{folder}/in", f"{folder}/one/all", concat=True, part_size=5)
    assert contents(f"{folder}/one") == {"all": b"".join(parts)}
    shuttle.copy(f"{folder}/in/part-6", f"{folder}/cut", concat=False, part_size=8)
    expected = {"part-00000": BIG[: 8 * MIB], "part-00001": BIG[8 * MIB :], "_SUCCESS": b""}
    assert contents(f"{folder}/cut") == expected


def test_hdfs_gets_the_block_size(url_in, hdfs_server):
    source, target = fill(url_in("disk"), {"f": BIG}), url_in("hdfs")
    with pytest.raises(UsageError, match="block"):
        shuttle.copy(source, target, block_size="4K")
    shuttle.copy(source, target, block_size=2, part_size=4)
    web, path = hdfs_server.web_url.replace("webhdfs", "http"), Location.parse(target).path
    with urllib.request.urlopen(f"{web}/webhdfs/v1{path}/f?op=GETFILESTATUS") as reply:
        assert json.load(reply)["FileStatus"]["blockSize"] == 2 * MIB


def test_parts_grow_to_fit_ten_thousand(s3_url):
    target, source = Location.parse(f"{s3_url}/f"), Source(Location.parse("/f"), 400 * GIB, "")

    def layout(part_size):
        outputs = [CopyOutput.copy_of(source, target)]
        return plan_layout(CopyRequest(target, CopyOptions(part_size=part_size), outputs=outputs))

    assert 9000 < layout(None).parts <= 10_000
    with pytest.raises(UsageError, match="at least 41"):
        layout(16 * MIB)


def test_many_small_files_are_copied_in_few_tasks(url_in):
    files = {str(n): b"%d" % n for n in range(100)}
    source, middle, target = fill(url_in("disk"), files), url_in("s3"), url_in("disk")
    shuttle.copy(source, middle)
    assert shuttle.copy(middle, target).copy_tasks.total < 10
    assert contents(target) == files


@pytest.mark.parametrize(
    "keys, message",
    [(["../out"], "stay inside"), (["a", "a/b"], "file and a folder"), (["a/b", "a//b"], "both")],
)
def test_keys_that_a_disk_cannot_hold_are_refused(s3_url, s3_server, tmp_path, keys, message):
    for key in keys:
        s3_server.client().put_object(Bucket=s3_url[5:], Key=f"in/{key}", Body=b"x")
    with pytest.raises(ShuttleError, match=message):
        shuttle.copy(f"{s3_url}/in", tmp_path / "copy")
    assert not list(tmp_path.iterdir())


def test_other_options_do_not_hide_that_a_bucket_is_the_same(url_in, s3_server):
    folder, options = fill(url_in("s3"), {"a": b"a", "b": b"b"}), s3_server.options
    with pytest.raises(UsageError, match="into itself"):
        shuttle.copy(folder, f"{folder}/inner", source_options=options)
    with pytest.raises(UsageError, match="one of the sources"):
        shuttle.copy(folder, f"{folder}/a", concat=True, source_options=options)


def test_skip_existing_sees_an_object_replaced_in_the_second_of_its_copy(url_in, tmp_path):
    source, copy = fill(url_in("s3"), {"f": b"new"}) + "/f", tmp_path / "f"
    copy.write_bytes(b"old")
    second = int(storage.file_info(Location.parse(source)).mtime)
    os.utime(copy, (second, second))
    shuttle.copy(source, copy, skip_existing=True)
    assert copy.read_bytes() == b"new"


def test_within_s3_no_bytes_pass_through_the_worker(url_in, proxy):
    source, target = fill(url_in("s3"), {"big": BIG, "small": b"x"}), url_in("s3")
    shuttle.copy(source, target, part_size=5, storage_options={"endpoint_url": proxy.url})
    assert contents(target) == contents(source)
    assert not [each for each in proxy.requests if re.fullmatch("GET .*/(big|small)", each)]


def upload_in_parts(s3_server, url, sizes):
    """As another tool would."""
    client, (bucket, _, key) = s3_server.client(), url[5:].partition("/")
    place = {"Bucket": bucket, "Key": key}
    place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]
    ends = [0, *itertools.accumulate(sizes), len(BIG)]
    parts = [
        {"PartNumber": n, "ETag": client.upload_part(**place, PartNumber=n, Body=BIG[a:b])["ETag"]}
        for n, (a, b) in enumerate(itertools.pairwise(ends), 1)
    ]
    client.complete_multipart_upload(**place, MultipartUpload={"Parts": parts})


@pytest.mark.parametrize("uploader", ["shuttle", "other"])
def test_a_damaged_range_is_caught_and_read_again(url_in, s3_server, proxy, uploader):
    source, target = url_in("s3"), url_in("disk")
    if uploader == "shuttle":
        shuttle.copy(fill(url_in("disk"), {"f": BIG}), source, part_size=5)
    else:
        upload_in_parts(s3_server, f"{source}/f", [5 * MIB, 5 * MIB])
    proxy.inject("flip-reply", "^GET [^?]*$")
    shuttle.copy(source, target, part_size=10, source_options={"endpoint_url": proxy.url})
    assert not proxy.pending
    assert contents(target) == {"f": BIG}


@pytest.mark.parametrize("sizes", [None, [], [8 * MIB]], ids=["whole", "one part", "two parts"])
@pytest.mark.parametrize("buffer", [8 * MIB, 16 * MIB], ids=["two reads", "one read"])
def test_damage_is_caught_in_a_file_that_fits_in_a_part(
    url_in, s3_server, proxy, monkeypatch, sizes, buffer
):
    source, target = url_in("s3"), url_in("disk")
    if sizes is None:
        fill(source, {"f": BIG})
    else:
        upload_in_parts(s3_server, f"{source}/f", sizes)
    for module in ("layout", "mover"):
        monkeypatch.setattr(f"shuttle.transfer.{module}.BUFFER", buffer)
    # The usual pool would keep a buffer of this size, and lend it to later tests.
    monkeypatch.setattr("shuttle.transfer.mover._BUFFERS", BufferPool(8 * buffer))
    proxy.inject("flip-reply", "^GET [^?]*$")
    shuttle.copy(source, target, source_options={"endpoint_url": proxy.url})
    assert not proxy.pending
    assert contents(target) == {"f": BIG}
    reads = [each for each in proxy.requests if re.fullmatch("GET [^?]*", each)]
    assert len(reads) == 2 * -(-len(BIG) // buffer)


def test_an_etag_of_uneven_parts_does_not_fail_the_copy(url_in, s3_server):
    source, target = url_in("s3"), url_in("disk")
    upload_in_parts(s3_server, f"{source}/f", [5 * MIB, 5 * MIB + 1])
    (note,) = shuttle.copy(source, target, part_size=5).notes
    assert f"{source}/f could not be checked" in note
    assert contents(target) == {"f": BIG}


def test_an_upload_outlasts_a_bad_link_and_spares_other_uploads(url_in, s3_server, s3_url, proxy):
    source, target = fill(url_in("disk"), {"f": BIG}), url_in("s3")
    key = f"{target.rpartition('/')[2]}/f"
    s3_server.client().create_multipart_upload(Bucket=s3_url[5:], Key=key)
    time.sleep(1)  # shuttle tells its own by their age, to within the time that a reply takes
    proxy.inject("lose-reply", r"POST .*\?uploads")
    for fault in ("throttle", "flip-request", "lose-reply"):
        proxy.inject(fault, "partNumber")
    shuttle.copy(source, target, part_size=5, destination_options={"endpoint_url": proxy.url})
    assert not proxy.pending
    assert contents(target) == {"f": BIG}
    assert open_uploads(s3_server, s3_url) == [key]


def test_a_source_replaced_midway_leaves_nothing(url_in, s3_server, s3_url, proxy, monkeypatch):
    source, target = fill(url_in("disk"), {"f": BIG}), url_in("s3")

    def replace_source(request):
        if "partNumber" in request:
            fill(source, {"f": BIG[::-1]})

    monkeypatch.setattr(proxy, "fault_for", replace_source)
    with pytest.raises(InputError, match="changed"):
        shuttle.copy(source, target, part_size=5, storage_options={"endpoint_url": proxy.url})
    assert (contents(target), open_uploads(s3_server, s3_url)) == ({}, [])


def test_each_side_has_its_own_options_and_its_own_errors(url_in, s3_server, monkeypatch):
    source, target = fill(url_in("s3"), {"f": b"x"}), url_in("s3")
    good = s3_server.options
    nested = {"endpoint_url": s3_server.endpoint, "aws_access_key_id": s3_server.key}
    nested["aws_secret_access_key"] = s3_server.secret
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        shuttle.copy(
            source, target, source_options=good, destination_options={"client_kwargs": nested}
        )
        with pytest.raises(ShuttleError, match="denied"):
            shuttle.copy(source, target, source_options=good)
    assert contents(target) == {"f": b"x"}
    with pytest.raises(ShuttleError, match="no bucket"):
        shuttle.copy(source, "s3://no-such-bucket/f")
    with pytest.raises(UsageError, match="at least 5"):
        shuttle.copy(source, target, part_size=1)


LINES = [b"%x\n" % (n * 7919 % 20_011) for n in range(20_000)]


@pytest.mark.parametrize("origin, goal", PAIRS[1:11])
def test_sort_works_between_stores(url_in, origin, goal):
    source, target = fill(url_in(origin), {"f": b"".join(LINES)}), fill(url_in(goal), {"f": b"old"})
    shuttle.sort(source, f"{target}/f", chunk_size="40K")
    assert contents(target) == {"f": b"".join(sorted(LINES))}


@pytest.mark.parametrize("kind", ["s3", "hdfs"])
def test_sort_keeps_its_shuffle_in_a_remote_store(url_in, kind, proxy, monkeypatch):
    folder, store = fill(url_in("disk"), {"f": b"".join(LINES) * 60}), url_in(kind)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    report = shuttle.sort(
        f"{folder}/f", f"{folder}/f", chunk_size="500K", buffer_size="4M", temporary_directory=store
    )
    requests = [each for each in proxy.requests if ".job" not in each]
    assert contents(folder) == {"f": b"".join(sorted(LINES * 60))}
    assert contents(store) == {}
    if kind == "s3":
        assert 0 < sum(each.startswith("PUT") for each in requests) <= 2 * report.splits
