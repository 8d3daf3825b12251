"""Finds the web addresses of a file system's name nodes in Hadoop's config files."""

import os
from collections.abc import Mapping
from contextlib import suppress
from xml.etree import ElementTree


def read_config(folder: str | None) -> dict[str, str]:
    home = os.environ.get("HADOOP_HOME")
    folder = folder or os.environ.get("HADOOP_CONF_DIR") or (home and f"{home}/etc/hadoop")
    config = {}
    for name in ("core-site.xml", "hdfs-site.xml") if folder else ():
        with suppress(OSError, ElementTree.ParseError):
            for entry in ElementTree.parse(f"{folder}/{name}").iterfind("property"):
                config[entry.findtext("name", "").strip()] = entry.findtext("value", "").strip()
    return config


def web_addresses(config: Mapping[str, str], host: str) -> list[str]:
    """The URLs to try for `host`, which may be a name service, or "" for the default one."""
    host = host or config.get("fs.defaultFS", "").partition("://")[2].rstrip("/")
    scheme = "https" if config.get("dfs.http.policy") == "HTTPS_ONLY" else "http"
    key = f"dfs.namenode.{scheme}-address"
    own = [name for name in config if f"{name}.".startswith(f"{key}.{host}.")]
    addresses = [config[name] for name in own or [key] if name in config]
    machine = host.rpartition(":")[0] or host
    return [f"{scheme}://{address}".replace("//0.0.0.0:", f"//{machine}:") for address in addresses]
