"""Every setting, in one frozen dataclass for each section of `shuttle.*` in the Dask config."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from shuttle.settings.base import (
    Section,
    choice,
    duration,
    flag,
    fraction,
    number,
    place,
    setting,
    size,
    unknown_name,
    whole,
)
from shuttle.sizes import GIB, KIB, MIB, parse_size

_ZOOKEEPER_OPTIONS = (
    *("auth_data", "sasl_options", "use_ssl", "ca", "certfile", "keyfile", "keyfile_password"),
    *("verify_certs", "check_hostname"),
)


@dataclass(frozen=True)
class JobSettings(Section):
    section = "jobs"

    redundancy: int = setting(1, whole(1), "Run each task on this many workers; the first wins.")
    speculation: bool = setting(True, flag, "Give a straggler a duplicate when a slot is free.")
    straggler_time: float = setting(
        0.5, duration, "An attempt is no straggler until it has run for this long."
    )
    # A drill at probability 0.5 then gives up on one task in 10^12.
    max_failures: int = setting(40, whole(1), "Fail the job when a task has failed this often.")
    max_errors: int = setting(
        6, whole(1), "The same, but failures by drills and by absent hosts do not count."
    )
    heartbeat_interval: float = setting(
        0.25, duration, "How often workers tell a job that they are alive, and how far they are."
    )
    worker_wait: float = setting(
        60.0, duration, "How long a job waits for a worker when the cluster has none."
    )
    task_fail_probability: float = setting(
        0.0, fraction, "Drill: the chance that an attempt fails."
    )
    node_fail_probability: float = setting(
        0.0,
        fraction,
        "Drill: the chance, at each heartbeat, that a worker leaves the job for good.",
    )
    seed: int | None = setting(None, whole(0), "The seed of the drills. Default: a random one.")

    @property
    def drills(self) -> bool:
        return bool(self.task_fail_probability or self.node_fail_probability)


@dataclass(frozen=True)
class SortSettings(Section):
    section = "sort"

    chunk_size: int | None = setting(
        None, size, "Input bytes for one sort task. Default: chosen from the input and the memory."
    )
    direct_limit: int = setting(
        4 * GIB, size, "A smaller sort of local files runs with no job, if it fits in memory."
    )
    batch_size: int | None = setting(
        None, whole(2), "The most runs that one merge takes at once. Default: as many as fit."
    )


def _names(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(filter(None, (str(name).strip() for name in names)))


def _options(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("must be a mapping of fsspec storage options")
    return value


def _weight(value: Any) -> float:
    if not 0 < number(value) < math.inf:
        raise ValueError(f"must be a number above zero, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class ShuffleSettings(Section):
    """Read where the master starts. Workers and clients get them from the master."""

    section = "shuffle"

    store: str | None = setting(
        None, place, "A folder or fsspec URL for segments. Default: Dask's `local-directory`."
    )
    store_options: dict[str, Any] | None = field(  # may hold secrets
        default=None,
        repr=False,
        metadata={"parse": _options, "doc": "fsspec storage options for the store."},
    )
    replicas: int = setting(2, whole(1), "Copies of each block when workers share no store.")
    keep: bool = setting(False, flag, "Leave a shuffle's data in the store when its job ends.")
    retention: float = setting(8 * 3600.0, duration, "How long abandoned data stays in the store.")

    memory: int | None = setting(
        None, size, "Buffers on each worker. Default: a quarter of its memory limit."
    )
    memory_threshold: float = setting(
        0.7, fraction, "Above this share of its memory limit, a worker takes one push at a time."
    )
    in_memory: bool = setting(
        False, flag, "Hold blocks in the buffers, and spill the rest. For one-process clusters."
    )
    block_size: int = setting(
        512 * KIB, size, "The most that writers cut data to. Blocks under an eighth get grouped."
    )
    request_size: int = setting(16 * MIB, size, "Bytes that a writer gathers before it pushes.")
    bytes_in_flight: int = setting(32 * MIB, size, "Unacknowledged bytes of one writer.")
    writer_threads: int = setting(2, whole(1), "Threads that write segments on each worker.")
    read_ahead: int = setting(16 * MIB, size, "Bytes that a reader fetches early over a network.")
    compression: str = setting(
        "auto",
        choice("auto", "none", "lz4", "zstd"),
        "How blocks are compressed. auto: zstd for a lazy graph's blocks that cross a slow link.",
    )

    partitions_per_worker: int = setting(
        16, whole(1), "A shuffle gets one shuffle worker for this many partitions."
    )
    exclude: tuple[str, ...] = setting(
        (), _names, "Names, hosts or addresses of workers that must not store blocks."
    )
    heartbeat_interval: float = setting(1.0, duration, "Time between a worker's reports.")
    silence: float = setting(5.0, duration, "A worker silent or busy for this long is excluded.")
    grace: float = setting(
        30.0, duration, "The wait for a silent or restarting host before its blocks are made again."
    )
    penalty: float = setting(10.0, duration, "How long a worker that failed a push is excluded.")
    probe_interval: float = setting(30.0, duration, "Time between checks of a working store.")
    patience: float = setting(1.0, duration, "The wait for a sign of life before trying another.")
    timeout: float = setting(60.0, duration, "The longest wait for one push or read.")


@dataclass(frozen=True)
class WorkerSettings(Section):
    """Read by each worker from its own Dask config."""

    section = "worker"

    weight: float = setting(1.0, _weight, "This worker's relative share of shuffle partitions.")
    datacenter: str = setting("", str, "A shuffle stays within one datacenter and cluster.")
    cluster: str = setting("", str, "See datacenter.")
    store: str | None = setting(None, place, "This worker's own store, in place of the master's.")


def _degree(value: Any) -> Any:
    if str(value).lower() == "auto":
        return "auto"
    if str(value).lower() in ("off", "false"):  # YAML reads off as false
        return 0
    if not str(value).isdecimal():
        raise ValueError(f"must be auto or a whole number, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class LatencySettings(Section):
    section = "latency"

    pipelining: int | str = setting(
        "auto", _degree, "Extra tasks to queue on each worker: auto, or a fixed number. 0 is off."
    )
    early_binding: bool = setting(
        True, flag, "Send tasks to workers before their inputs are finished, when links are slow."
    )
    push_limit: int = setting(
        1 << 20, parse_size, "Outputs up to this size go straight to their next worker. 0 is off."
    )
    communication_slots: int = setting(
        4,
        whole(0),
        "Reads that a worker may run ahead of their tasks. Eight small ones are one. 0 is off.",
    )
    decoupling_threshold: int = setting(
        1 << 16, parse_size, "A task's only read runs ahead of it if it is at least this size."
    )


def _web_address(value: Any) -> str:
    if value != "" and not re.match(r"(https?|s?webhdfs)://", str(value), re.IGNORECASE):
        raise ValueError("must be a URL such as http://namenode:9870")
    return str(value)


def _addresses(value: Any) -> str:
    if not all(re.fullmatch(r"(amazon|https?://[^=]+)=https?://.+", p) for p in str(value).split()):
        raise ValueError("must be pairs such as http://localhost:9000=http://s3:9000")
    return str(value)


@dataclass(frozen=True)
class StorageSettings(Section):
    section = "storage"

    retries: int = setting(
        8, whole(0), "How often a throttled or broken request is sent again, with growing pauses."
    )
    connect_timeout: float = setting(4.0, duration, "How long a store may take to connect.")
    timeout: float = setting(60.0, duration, "How long a store may stay silent in a request.")
    s3_addresses: str | None = setting(
        None,
        _addresses,
        "Where this process reaches an S3 server that clients know by another address: "
        "THEIRS=OURS, with spaces between pairs.",
    )
    webhdfs_url: str | None = setting(
        None,
        _web_address,
        "The WebHDFS address that joins parts for hdfs://, such as http://namenode:9870. "
        "Default: from the Hadoop config files.",
    )


@dataclass(frozen=True)
class TransferSettings(Section):
    section = "transfer"

    requests: int = setting(48, whole(1), "The most files or parts that one task moves at once.")
    direct_limit: int = setting(
        256 * MIB, size, "A smaller copy runs with no job. What S3 copies by itself does not count."
    )


def _client_options(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):  # not echoed, as it may hold a password
        raise ValueError("must be a mapping of names to values")
    options = {str(name).replace("-", "_"): each for name, each in value.items()}
    for name in options.keys() - _ZOOKEEPER_OPTIONS:
        raise unknown_name("the ZooKeeper option ", name, _ZOOKEEPER_OPTIONS)
    if any(len(pair) != 2 for pair in options.get("auth_data", ())):
        raise ValueError('auth_data must be such as [[digest, "user:password"]]')
    return options


@dataclass(frozen=True)
class FailoverSettings(Section):
    section = "failover"

    zookeeper: str | None = setting(
        None, str, "zk://HOSTS/NAME: schedulers with the same name elect one master."
    )
    zookeeper_options: dict[str, Any] | None = field(  # may hold secrets
        default=None,
        repr=False,
        metadata={"parse": _client_options, "doc": "Kazoo's options for a login and for TLS."},
    )
    session_timeout: float | None = setting(
        None,
        duration,
        "A master that ZooKeeper has not heard for this long is replaced. "
        "Default: 4s with one ZooKeeper host, and 20s with several.",
    )
    master_wait: float = setting(60.0, duration, "How long a client waits for a master.")


@dataclass(frozen=True)
class RpcSettings(Section):
    section = "rpc"

    mailbox_messages: int = setting(
        8192, whole(2), "The most messages that one sender may have waiting at one endpoint."
    )
    mailbox_size: int = setting(
        128 * MIB, size, "The bytes that one sender may have waiting at one endpoint."
    )
