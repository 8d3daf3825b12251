"""Runs the services of docker-compose.yml as plain processes.

Each container gets a loopback address of its own, which stands for its host name, and folders that
stand for its volumes. Commands, ports, environment and conf/ files are otherwise as written.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.monitoring.prometheus import with_static_targets
from tests.support.clusters import PATIENCE, Process, wait_until

ROOT = Path(__file__).parents[2]
_WALLS = str(Path(__file__).with_name("walls"))
_ENTRY_POINTS = {"prometheus": ["prometheus"], "s3": ["weed"]}  # those of their images


def read_services(variables=None):
    def interpolate(match):
        return "$" if match[0] == "$$" else (variables or {}).get(match[1]) or match[2]

    def walk(node):
        if isinstance(node, dict):
            return {key: walk(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(walk, node))
        return re.sub(r"\$\$|\$\{(\w+):-(.*?)\}", interpolate, node) if type(node) is str else node

    return walk(yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"])


def read_env_file(path):
    lines = (ROOT / path).read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if not line.startswith("#"))


class Compose(ExitStack):
    """`stand_ins` replaces text, such as a server's `name:port` by that of one that runs here."""

    def __init__(self, folder, variables=None, stand_ins=None):
        super().__init__()
        self.services = read_services(variables)
        self.host_folder = folder / "host"
        self.host_folder.mkdir()
        self.containers = {}
        self._folder = folder
        self._stand_ins = stand_ins or {}
        self._subnet = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self._names = {
            name: f"{self._subnet}.{10 * place}" for place, name in enumerate(self.services, 1)
        }

    def start(self, name, *flags, command=None, **env):
        """One more container of a service, with its own command unless another is given."""
        service, others = self.services[name], self.containers.setdefault(name, [])
        ip = f"{self._names[name][:-1]}{len(others)}"
        home = self._folder / f"{name}-{len(others)}"
        home.mkdir()
        mounts = dict(self._mount(volume, home) for volume in service.get("volumes", []))

        def local(text):
            text = re.sub(r"\b0\.0\.0\.0\b|\blocalhost\b", ip, self._with_addresses(text))
            for inside, outside in mounts.items():
                text = re.sub(rf"(^|=){inside}\b", rf"\g<1>{outside}", text)
            return text

        command = command or service["command"]
        words = shlex.split(local(command)) if isinstance(command, str) else map(local, command)
        environment = {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": _WALLS,
            "WALL_HIDDEN": str(self.host_folder),
            **{key: local(value) for key, value in service.get("environment", {}).items()},
            **env,
        }
        command = [*_ENTRY_POINTS.get(name, ()), *words, *flags]
        cwd = local(service.get("working_dir", str(home)))
        # Any program, where `Process` starts only this environment's scripts.
        launch = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
        process = Process("python", "-Sc", launch, *command, env=environment, cwd=cwd)
        self.callback(process.kill)
        process.ip, process.environment = ip, os.environ | environment
        process.check = [local(word) for word in service.get("healthcheck", {}).get("test", [])]
        others.append(process)
        return process

    def await_health(self, *containers):
        def healthy(container):
            assert container.popen.poll() is None, container.output
            kind, *command = container.check
            assert kind == "CMD"
            host, port = re.search(r"http://([\d.]+):(\d+)", command[-1]).groups()
            with socket.socket() as probe:  # a check is a process, which slows the start it awaits
                if probe.connect_ex((host, int(port))):
                    return False
            done = subprocess.run(command, env=container.environment, capture_output=True)
            return done.returncode == 0

        for container in containers:
            wait_until(lambda container=container: healthy(container), "a healthy container")

    def on_host(self, *args):
        """Run `shuttle` where only published ports can be reached. 127.0.0.1 is the host."""
        own = f"{self._subnet}.1"
        published = {
            f"{own}:{outer}": [self._names[name], int(inner)]
            for name, service in self.services.items()
            for _, outer, inner in (port.split(":") for port in service.get("ports", []))
        }
        done = subprocess.run(
            [sys.executable, "-m", "shuttle", *(arg.replace("127.0.0.1", own) for arg in args)],
            env=os.environ | {"PYTHONPATH": _WALLS, "WALL_PUBLISHED": json.dumps(published)},
            cwd=self.host_folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert "wall:" not in done.stderr, done.stderr
        return done

    def _with_addresses(self, text):
        for old, new in self._stand_ins.items():
            text = text.replace(old, new)
        names = "|".join(self._names)
        host = rf"(?:(?<=--host )|(?<=--ip )|(?<=-ip=))({names})\b|\b({names})(?=:\d)"
        return re.sub(host, lambda match: self._names[match[1] or match[2]], text)

    def _lookups(self, file):
        """What Compose's DNS would answer Prometheus now."""
        return {
            name: [f"{each.ip}:{lookup['port']}" for each in self.containers.get(name, [])]
            for job in yaml.safe_load(file.read_text())["scrape_configs"]
            for lookup in job.get("dns_sd_configs", [])
            for name in lookup["names"]
        }

    def _mount(self, volume, home):
        source, inside = volume.split(":")[:2]
        outside = home / Path(source).name
        if source.startswith("."):
            shutil.copytree(ROOT / source, outside)
            for file in outside.glob("prometheus.yml"):
                config = with_static_targets(yaml.safe_load(file.read_text()), self._lookups(file))
                config["global"]["scrape_interval"] = "1s"  # to keep the test short
                file.write_text(yaml.safe_dump(config))
            for file in [*outside.glob("*.yaml"), *outside.glob("*.yml")]:
                file.write_text(self._with_addresses(file.read_text()))
        else:
            outside.mkdir()
        return inside, str(outside)
