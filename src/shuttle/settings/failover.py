"""Settings of high availability."""

from dataclasses import dataclass

from shuttle.settings.section import Section, duration, setting


@dataclass(frozen=True)
class FailoverSettings(Section):
    section = "failover"

    zookeeper: str | None = setting(
        None, str, "zk://HOSTS/NAME: schedulers with the same name elect one master."
    )
    session_timeout: float = setting(
        4.0, duration, "A master that ZooKeeper has not heard for this long is replaced."
    )
    master_wait: float = setting(60.0, duration, "How long a client waits for a master.")
