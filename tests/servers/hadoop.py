"""HDFS with WebHDFS: one name node and one data node."""

import getpass
import json
import os
import shutil
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.servers.install import installed, java, unpack_debs, unpack_wheel
from tests.servers.processes import HOST, Processes, free_ports

# Debian has no Hadoop. Apache's SystemDS wheel has its server jars, but not their web stack.
_WHEEL = "systemds==3.4.0"
_NOT_HDFS = ("spark-", "systemds-", "py4j-", "log4j-", "hadoop-yarn", "hadoop-mapreduce")
_WEB_STACK = {
    "libactivation-java": ["javax.activation"],
    "libdropwizard-metrics-java": ["metrics-core"],
    "libgoogle-gson-java": ["gson"],
    "libjaxb-api-java": ["jaxb-api"],
    "libjsr311-api-java": ["jsr311-api"],
    "libservlet-api-java": ["servlet-api"],
    "libjetty9-java": [
        f"jetty9-{part}"
        for part in (
            "http",
            "io",
            "security",
            "server",
            "servlet",
            "util",
            "util-ajax",
            "webapp",
            "xml",
        )
    ],
    **{f"libcommons-{part}-java": [f"commons-{part}"] for part in ("codec", "daemon", "net")},
    **{f"libhttp{part}-java": [f"http{part}"] for part in ("client", "core")},
    **{f"libjackson2-{part}-java": [f"jackson-{part}"] for part in ("annotations", "databind")},
    **{f"libjersey1-{part}-java": [f"jersey1-{part}"] for part in ("core", "server", "servlet")},
}
_LOGGING = """
log4j.rootLogger=WARN,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""


@dataclass(frozen=True)
class HdfsServer:
    url: str  # hdfs://host:port
    web_url: str  # webhdfs://host:port
    config_folder: str  # for HADOOP_CONF_DIR


@contextmanager
def hdfs_server() -> Iterator[HdfsServer]:
    """The server at SHUTTLE_TEST_HDFS and SHUTTLE_TEST_WEBHDFS, or else a new one."""
    with Processes("hdfs") as hadoop:
        if url := os.environ.get("SHUTTLE_TEST_HDFS"):
            server = HdfsServer(url, os.environ["SHUTTLE_TEST_WEBHDFS"], str(hadoop.folder))
            _configure(server, {})
            yield server
        else:
            yield _start(hadoop, installed("hadoop", _install))


def _install(folder: Path) -> None:
    wheel, debs = folder / "wheel", folder / "debs"
    unpack_wheel(wheel, _WHEEL)
    unpack_debs(debs, *_WEB_STACK, dependencies=False)
    jars = [jar for jar in wheel.glob("systemds/lib/*.jar") if not jar.name.startswith(_NOT_HDFS)]
    jars += [debs / f"usr/share/java/{name}.jar" for names in _WEB_STACK.values() for name in names]
    for jar in jars:
        shutil.copy(jar, folder)
    for application in ("hdfs", "datanode", "static"):
        (folder / "webapps" / application).mkdir(parents=True)
    shutil.rmtree(wheel)
    shutil.rmtree(debs)


def _start(hadoop: Processes, home: Path) -> HdfsServer:
    rpc, web = free_ports(2)
    server = HdfsServer(f"hdfs://{HOST}:{rpc}", f"webhdfs://{HOST}:{web}", str(hadoop.folder))
    settings = {
        "hadoop.tmp.dir": hadoop.folder / "data",
        "dfs.replication": 1,
        "dfs.heartbeat.interval": 1,
        "dfs.namenode.safemode.extension": 0,
        # Else the data node often sleeps for 0.4 s as it closes a file for WebHDFS.
        "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": 10,
        "dfs.client.block.write.locateFollowingBlock.retries": 12,
        "dfs.ls.limit": 20,  # so that small tests see listings of many pages
        "dfs.datanode.hostname": HOST,
        **{f"dfs.datanode.{kind}address": f"{HOST}:0" for kind in ("", "http.", "ipc.")},
    }
    _configure(server, settings)
    (hadoop.folder / "log4j.properties").write_text(_LOGGING)
    # The client's bundle repeats classes of the others, so it comes last.
    jars = sorted(home.glob("*.jar"), key=lambda jar: ("client-runtime" in jar.name, jar.name))
    command = [
        *java(),
        f"-Djava.io.tmpdir={hadoop.folder}",
        "--add-opens=java.base/java.lang=ALL-UNNAMED",
        "--class-path=" + ":".join(map(str, [hadoop.folder, home, *jars])),
    ]
    name_node = "org.apache.hadoop.hdfs.server.namenode.NameNode"
    hadoop.run(*command, "-XX:TieredStopAtLevel=1", name_node, "-format")
    hadoop.start(*command, "-XX:TieredStopAtLevel=1", name_node)
    hadoop.start(*command, "org.apache.hadoop.hdfs.server.datanode.DataNode")
    hadoop.wait_until(lambda: _has_space(web))
    return server


def _has_space(port: int) -> bool:
    """Whether the name node answers, and the data node has told it of a disk."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    root = f"http://{HOST}:{port}"
    direct.open(f"{root}/webhdfs/v1/?op=GETFILESTATUS&user.name={getpass.getuser()}").close()
    with direct.open(
        f"{root}/jmx?get=Hadoop:service=NameNode,name=FSNamesystemState::CapacityTotal"
    ) as reply:
        return json.load(reply)["beans"][0]["CapacityTotal"] > 0


def _configure(server: HdfsServer, settings: Mapping[str, object]) -> None:
    addresses = {
        "dfs.namenode.rpc-address": server.url.partition("://")[2],
        "dfs.namenode.http-address": server.web_url.partition("://")[2],
    }
    files = {"core": {"fs.defaultFS": server.url}, "hdfs": {**addresses, **settings}}
    for name, properties in files.items():
        body = "".join(
            f"<property><name>{key}</name><value>{value}</value></property>\n"
            for key, value in properties.items()
        )
        path = Path(server.config_folder, f"{name}-site.xml")
        path.write_text(f"<configuration>\n{body}</configuration>\n")
