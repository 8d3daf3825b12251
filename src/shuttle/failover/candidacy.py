"""What a scheduler must have before it stands for election."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shuttle import storage
from shuttle.errors import UsageError
from shuttle.failover.directory import ClusterName
from shuttle.settings.failover import FailoverSettings
from shuttle.settings.shuffle import ShuffleSettings
from shuttle.shuffle.store import store_root

if TYPE_CHECKING:
    from shuttle.failover.election import Election


def prepare_election(failover: FailoverSettings, shuffle: ShuffleSettings) -> Election | None:
    """The election that these settings ask for, if any. Raises if it could not work."""
    if failover.zookeeper is None:
        return None
    name = ClusterName.parse(failover.zookeeper)
    if shuffle.store is None or shuffle.store.startswith("memory:"):
        raise UsageError(
            "--zookeeper needs a --store that every scheduler sees, "
            "such as s3://bucket/shuffle or a shared mount"
        )
    if shuffle.in_memory:
        raise UsageError("--zookeeper cannot work with --in-memory: workers end with their master")
    store = store_root(shuffle.store, shuffle.store_options)
    folder = store / f"shuttle-{name.name}.cluster"
    storage.make_folder(store)
    storage.make_private_folder(folder)
    from shuttle.failover.election import Election

    return Election(name, failover.session_timeout, folder)
