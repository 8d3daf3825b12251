"""Settings of remote stores."""

from dataclasses import dataclass

from shuttle.settings.section import Section, duration, setting, whole


@dataclass(frozen=True)
class StorageSettings(Section):
    section = "storage"

    retries: int = setting(
        8, whole(0), "How often a throttled or broken request is sent again, with growing pauses."
    )
    connect_timeout: float = setting(4.0, duration, "How long a store may take to connect.")
    timeout: float = setting(60.0, duration, "How long a store may stay silent in a request.")
    webhdfs_url: str | None = setting(
        None,
        str,
        "The WebHDFS address that joins parts for hdfs://, such as http://namenode:9870. "
        "Default: from the Hadoop config files.",
    )
