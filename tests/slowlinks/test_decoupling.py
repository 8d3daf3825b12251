"""Reading stores ahead of the threads that compute."""

import random
import threading

import dask.config
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shuttle
from shuttle.cancel import CancelToken
from shuttle.errors import CancelledError, StoreError
from shuttle.settings.sections import LatencySettings
from shuttle.shuffle.flow_control import ByteBudget, Slots
from shuttle.sizes import MIB
from shuttle.sorting import tasks
from shuttle.storage import Location, Source
from shuttle.storage.prefetch import FileRange, Prefetcher
from tests.sorting.support import in_order
from tests.support.clusters import PATIENCE, wait_until
from tests.support.links import Link

DATA = random.Random(0).randbytes(40 * MIB)


class File:
    """A remote file that notes each read, and answers only while it is `open`."""

    def __init__(self, url="memory://file", error=None):
        self.reads, self.open, self.error = [], threading.Event(), error
        self.open.set()

        class Noting(Source):
            def read_into(_, offset, buffer):
                if len(buffer):
                    self.reads.append((offset, len(buffer)))
                    assert self.open.wait(PATIENCE)
                    if self.error:
                        raise self.error
                    buffer[:] = DATA[offset : offset + len(buffer)]

        self.source = Noting(Location.parse(url), len(DATA), "v1")

    def span(self, start=0, end=None):
        return FileRange(self.source, start, end or len(DATA))

    @property
    def asked(self):
        return sum(length for _, length in self.reads)


def fetcher(**settings):
    return Prefetcher(LatencySettings(**settings), threads=1)


def read_through(source, start, end):
    return b"".join(source.read(at, min(MIB, end - at)) for at in range(start, end, MIB))


@pytest.fixture
def wait_for_slots_to_rest():
    earlier = set(threading.enumerate())  # another test may have left one at a silent store
    return lambda: wait_until(
        lambda: "shuttle-fetch" not in {each.name for each in {*threading.enumerate()} - earlier}
    )


def test_reads_are_bounded_by_the_slots_and_then_by_the_window(wait_for_slots_to_rest):
    file = File()
    file.open.clear()
    with fetcher(communication_slots=3).fetch([file.span()]) as (source,):
        wait_until(lambda: len(file.reads) >= 3)
        assert len(file.reads) == 3
        file.open.set()
        wait_for_slots_to_rest()
        assert 12 * MIB < file.asked <= 16 * MIB
        assert read_through(source, 0, len(DATA)) == DATA
    assert file.asked == len(DATA)


def test_small_reads_share_slots(wait_for_slots_to_rest):
    file = File()
    file.open.clear()
    spans = [file.span(at, at + 100) for at in range(0, 5000, 100)]
    with fetcher(communication_slots=2).fetch(spans) as sources:
        wait_until(lambda: len(file.reads) >= 16)
        assert len(file.reads) == 16
        file.open.set()
        wait_for_slots_to_rest()
        read = [each.read(span.start, 100) for each, span in zip(sources, spans, strict=True)]
    assert (b"".join(read), len(file.reads)) == (DATA[:5000], 50)


def test_a_queued_task_is_read_for_once_the_running_one_has_all_it_needs(wait_for_slots_to_rest):
    running, queued, slots = File(), File(), fetcher()
    with slots.fetch([running.span()]) as (source,), slots.fetch([queued.span()]):
        source.read(0, 1)
        wait_for_slots_to_rest()
        assert not queued.reads
        read_through(source, 0, len(DATA))
        wait_until(lambda: queued.reads)


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("/on/a/disk", {}),
        ("memory://file", {"communication_slots": 0}),
        ("memory://file", {"decoupling_threshold": 3 * MIB}),
    ],
)
def test_some_reads_are_left_to_the_task(url, settings):
    file = File(url)
    with fetcher(**settings).fetch([file.span(0, 2 * MIB)]) as (source,):
        assert source.read(5, 10) == DATA[5:15]
    assert file.reads == [(5, 10)]


def test_reads_in_any_order_and_past_the_span_give_the_files_bytes():
    dice = random.Random(1)
    with fetcher().fetch([File().span(3 * MIB, 30 * MIB)]) as (source,):
        for _ in range(40):
            at, length = dice.randrange(len(DATA)), dice.randrange(5 * MIB)
            assert source.read(at, length) == DATA[at : at + length]


@pytest.mark.parametrize("size", [16 * MIB, 17 * MIB])
def test_a_span_that_is_not_read_in_order_is_held_whole_if_it_fits_the_window(
    wait_for_slots_to_rest, size
):
    file = File()
    with fetcher().fetch([FileRange(file.source, 0, size, in_order=False)]) as (source,):
        wait_for_slots_to_rest()
        for at in (size - 9, 0):
            assert source.read(at, 9) == DATA[at : at + 9]
    assert file.asked == (size if size == 16 * MIB else 18)


def test_the_error_of_a_slot_reaches_the_task():
    file = File(error=StoreError("it broke"))
    with fetcher().fetch([file.span()]) as (source,), pytest.raises(StoreError, match="it broke"):
        source.read(0, 1)


def test_a_task_that_waits_for_a_silent_store_can_be_killed():
    file, token = File(), CancelToken()
    token.cancel()
    file.open.clear()
    with fetcher().fetch([file.span()], token) as (source,), pytest.raises(CancelledError):
        source.read(0, 1)
    file.open.set()


def test_a_task_does_its_own_reading_while_every_slot_is_stuck():
    stuck, file, slots = File(), File(), fetcher()
    stuck.open.clear()
    with slots.fetch([stuck.span()]), slots.fetch([file.span()]) as (source,):
        assert read_through(source, 0, len(DATA)) == DATA
    stuck.open.set()


def test_what_a_head_start_has_read_is_not_read_again(wait_for_slots_to_rest):
    file = File()
    with fetcher().head_start([file.span(0, 8 * MIB)]):
        wait_for_slots_to_rest()
        for start, end in ((0, 5 * MIB + 9), (5 * MIB + 9, 12 * MIB)):
            with fetcher().fetch([file.span(start, end)]) as (source,):
                assert read_through(source, start, end) == DATA[start:end]
    assert file.asked == 12 * MIB


def test_a_retry_does_not_inherit_the_failed_read_of_a_head_start(wait_for_slots_to_rest):
    file = File(error=StoreError("it broke"))
    with fetcher().head_start([file.span(0, 8 * MIB)]):
        wait_for_slots_to_rest()
        file.error, spans = None, [file.span(0, MIB // 2)]
        with fetcher().fetch(spans) as (source,), pytest.raises(StoreError):
            source.read(0, 1)
        with fetcher().fetch(spans) as (source,):
            assert source.read(0, 9) == DATA[:9]


def test_slots_are_given_by_number_and_by_bytes():
    slots = Slots(LatencySettings(communication_slots=2), threads=1, budget=ByteBudget(200))
    with slots.slot(60) as first, slots.slot(60) as too_large, slots.slot(40) as second:
        assert (first, too_large, second) == (True, False, True)
        with slots.slot(0) as third:
            assert not third
    with slots.slot(100) as again:
        assert again


@pytest.mark.parametrize("chunk_size", ["3M", "32M"], ids=["a job", "one thread"])
def test_a_sort_takes_each_byte_over_a_thin_link_once(
    s3_server, s3_url, monkeypatch, tmp_path, chunk_size
):
    text = DATA[: 9 * MIB].hex("\n", 40).encode() + b"\n"
    s3_server.client().put_object(Bucket=s3_url.removeprefix("s3://"), Key="in", Body=text)
    threads, read = set(), Source.read_into

    def noting(source, offset, buffer):
        if len(buffer) >= MIB:
            threads.add(threading.current_thread().name)
        read(source, offset, buffer)

    monkeypatch.setattr(Source, "read_into", noting)
    patient = dask.config.set({"shuttle.jobs.straggler-time": PATIENCE})
    with patient, Link(s3_server.environment["AWS_ENDPOINT_URL"], rate=50e6) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", link.url)
        shuttle.sort(f"{s3_url}/in", tmp_path / "out", chunk_size=chunk_size, parallel=2)
    assert (tmp_path / "out").read_bytes() == in_order(text)
    assert "shuttle-fetch" in threads
    assert len(text) < link.down.carried < 1.1 * len(text)


def test_the_row_groups_of_remote_parquet_are_read_ahead(s3_server, s3_url, monkeypatch, tmp_path):
    dice, names = np.random.default_rng(0), "abcdefgh"
    table = pa.table({name: dice.permutation(80_000) for name in names})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=10_000)
    bucket, data = s3_url.removeprefix("s3://"), (tmp_path / "in.parquet").read_bytes()
    s3_server.client().put_object(Bucket=bucket, Key="in.parquet", Body=data)
    ahead, by_tasks, read, sort = [], [], Source.read_into, tasks.sort_chunk
    sorting = threading.local()

    def noting(source, offset, buffer):
        if threading.current_thread().name == "shuttle-fetch":
            ahead.append(offset)
        elif len(buffer) and hasattr(sorting, "began") and offset + len(buffer) < source.size:
            by_tasks.append(offset)
        read(source, offset, buffer)

    def sorting_chunk(*args):
        sorting.began = True
        return sort(*args)

    monkeypatch.setattr(Source, "read_into", noting)
    monkeypatch.setattr(tasks, "sort_chunk", sorting_chunk)
    with dask.config.set({"shuttle.jobs.straggler-time": PATIENCE}):
        output = tmp_path / "out.parquet"
        shuttle.sort(f"{s3_url}/in.parquet", output, by="c", chunk_size="1M", parallel=2)
    assert pq.read_table(output).equals(table.sort_by("c"))
    assert ahead
    assert len(ahead + by_tasks) == 8  # one request for each group, and not for each column
