"""Shuffles of a user's own bytes and tables."""

import asyncio
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from distributed import Client

import shuttle
from shuttle.errors import ClusterError, UsageError
from tests.support.clusters import LoopbackCluster
from tests.support.frames import wait_until_empty


@pytest.fixture
def cluster(tmp_path):
    with LoopbackCluster(workers=2) as cluster:
        shuttle.install(cluster.client, store=str(tmp_path))
        yield cluster
        wait_until_empty(tmp_path)


def test_the_first_attempt_to_commit_is_read_in_map_order(cluster):
    def write(shuffle, map, text):
        with shuffle.writer(map) as writer:
            reused = bytearray(text)
            writer.write(1, reused)
            reused[0] = ord("!")
            writer.write(1, b"")
            if text == b"fails":
                raise KeyError

    client = cluster.client
    with shuttle.open_shuffle(client, maps=2, partitions=2) as shuffle:
        client.submit(write, shuffle, 1, b"second").result()
        assert isinstance(client.submit(write, shuffle, 0, b"fails").exception(), KeyError)
        with pytest.raises(ClusterError, match="1 of 2 maps have committed"):
            shuffle.read(1)
        write(shuffle, 0, b"first")
        client.submit(write, shuffle, 0, b"late").result()
        blocks = client.submit(lambda shuffle: list(shuffle.read(1)), shuffle).result()
        assert blocks == list(shuffle.read(1)) == [b"first", b"", b"second", b""]
        assert list(shuffle.read(0)) == []
        assert shuffle.read_table(0) is None
        with pytest.raises(UsageError, match="not one Arrow table"):
            shuffle.read_table(1)


def test_the_example_in_the_docs(cluster):
    text = (Path(__file__).parents[2] / "docs/shuffle-api.md").read_text()
    names = {"client": cluster.client}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert names["tables"] == [pa.table({"n": range(p, 40, 2)}) for p in range(2)]


def test_a_shuffle_goes_with_its_client(cluster, tmp_path):
    client = cluster.add_client()
    with shuttle.open_shuffle(client, maps=1, partitions=1).writer(0) as writer:
        writer.write(0, b"x")
    assert list(tmp_path.glob("*.shuffle"))
    client.close()


def test_an_asynchronous_client_closes_with_async_with(cluster, tmp_path):
    def write(shuffle):
        with shuffle.writer(0) as writer:
            writer.write(0, b"x")

    async def use():
        address = cluster.client.scheduler.address
        async with Client(address, asynchronous=True, set_as_default=False) as client:
            async with await shuttle.open_shuffle(client, maps=1, partitions=1) as shuffle:
                with pytest.raises(UsageError, match="async with"), shuffle:
                    pass
                await client.submit(write, shuffle)
                assert await asyncio.to_thread(lambda: list(shuffle.read(0))) == [b"x"]
            await asyncio.to_thread(wait_until_empty, tmp_path)

    asyncio.run(use())


def test_numpy_integers_are_taken_and_fractions_refused(cluster):
    with shuttle.open_shuffle(cluster.client, maps=np.int64(1), partitions=2) as shuffle:
        with pytest.raises(UsageError, match="map must be"), shuffle.writer(0.5):
            pass
        with shuffle.writer(np.int8(0)) as writer:
            with pytest.raises(UsageError, match="partition must be"):
                writer.write(0.5, b"x")
            writer.write(np.uint64(1), b"y")
        assert list(shuffle.read(np.int64(1))) == [b"y"]


def test_bad_counts_and_a_missing_plugin_are_named():
    with LoopbackCluster(workers=0) as bare:
        with pytest.raises(UsageError, match="partitions must be"):
            shuttle.open_shuffle(bare.client, maps=1, partitions=0)
        with pytest.raises(ClusterError, match=r"shuttle\.install"):
            shuttle.open_shuffle(bare.client, maps=1, partitions=1)
