"""The manual's examples, run as written but for the names of servers, buckets and scratch.

Starting Python costs more than most examples do, so those that need no shell and no Dask client run
in this process.
"""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest

import shuttle
from shuttle import storage
from shuttle.cli.main import run
from shuttle.storage import Location
from tests.docs.pages import PAGES, ROOT, examples
from tests.support.clusters import ProcessCluster

# These need certificates, ZooKeeper or containers, or take hours.
RUN_ELSEWHERE = {
    "docs/deployment.md": "tests/deploy",
    "docs/endpoints.md": "tests/rpc/test_peers.py",
    "docs/high-availability.md": "tests/failover",
    "docs/performance.md": "benchmarks",
    "docs/security.md": "tests/security",
    "docs/settings.md": "tests/settings",
    "docs/shuffle-api.md": "tests/graphs/test_api.py",
    "workflows/README.md": "tests/workflows",
}
# The fixtures stand in for these: shuttle is installed, and the cluster is running. The drills and
# benchmarks of a checkout take minutes.
SETUP = re.compile(
    r"^(python3 -m venv .*?pip install \. && "
    r"|(dask-|\./run-tests|docker |.*\bpytest |python -m (tests|benchmarks)\.).*)",
    re.M,
)
SHELL_SYNTAX = re.compile(r"[|&;<>*?~`]")
SHELL_STATE = re.compile(r"\$|<<|^(export|cd|for|if) ", re.M)
COMPILING = re.compile(r"^shuttle: compiling kernels.*\n", re.M)
LINES = "2,b,30\n1,a,4\n3,c,100\n"
FILES = "big input big.txt"
# What examples in Python take for granted, by the names that need it.
GIVEN = {
    "": "import asyncio, dask, shuttle",
    "client|address": "from distributed import Client; address = 'tcp://master:8786'",
    "client": "client = Client(address)",
    "orders|customers|dd": (
        "import dask.dataframe as dd\n"
        "orders = customers = dd.from_dict({'customer': [1, 2], 'country': ['NZ', 'PE']}, 2)"
    ),
    "collections": "collections = [dask.delayed(abs)(-1)]",
}


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with ProcessCluster("--store", tmp_path_factory.mktemp("store")) as cluster:
        yield cluster


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A reader's folder, with every file that the examples name."""
    shutil.copytree(ROOT / "workflows/data", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "workflows/data", tmp_path / "workflows/data")
    for file in FILES.split():
        (tmp_path / file).write_text(LINES)
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("LC_COLLATE", "C")
    return tmp_path


class Servers:
    """Real servers for the names in one page's examples. Each starts only if it is named."""

    def __init__(self, request, home, text):
        self._request, self._home = request, home
        self._names = {"/scratch": str(home / "scratch")}
        if "s3://" in text:
            self._fill("s3://", request.getfixturevalue("s3_url"))
            self._add_profile("old")
        if "hdfs:///" in text:
            self._fill("hdfs:///", request.getfixturevalue("hdfs_url"))
        # The shared cluster has no keys to these stores.
        self._needs_own_cluster = re.search(
            "(s3|hdfs)://.*(--scheduler|client)|client.*s3://", text
        )

    def local(self, text):
        text = re.sub("|".join(self._names), lambda found: self._names[found[0]], text)
        text = re.sub(r"tcp://[\w.]+:8786", lambda _: self._address, text)
        assert set(re.findall(r"(?:tcp|tls|hdfs|zk|https?)://([\w.]*)", text)) <= {"127.0.0.1"}
        return text

    @cached_property
    def _address(self):
        if not self._needs_own_cluster:
            return self._request.getfixturevalue("shared_cluster").address
        cluster = ProcessCluster("--store", self._home / "scratch", workers=1).__enter__()
        self._request.addfinalizer(cluster.close)
        return cluster.address

    def _fill(self, prefix, url):
        self._names[prefix] = f"{url}/"
        storage.put_file(Location.parse(f"{url}/logs/2026/part-0"), [LINES.encode()])

    def _add_profile(self, profile):
        key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        file = self._home / "credentials"
        file.write_text(f"[{profile}]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
        self._request.getfixturevalue("monkeypatch").setenv(
            "AWS_SHARED_CREDENTIALS_FILE", str(file)
        )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and name(page) not in RUN_ELSEWHERE], ids=name
)
def test_examples_run(page, home, request, capfd):
    found = examples(page)
    servers = Servers(request, home, "".join(each.text for each in found))
    python = "".join(each.text for each in found if each.language == "python")
    needs_dask = re.search(r"client|dask|await|dd\.", python, re.IGNORECASE)
    names = {"shuttle": shuttle}

    for example in found:
        if example.language == "sh":
            status, printed = run_shell(servers.local(SETUP.sub("", example.text)), capfd)
        elif not needs_dask:
            exec(servers.local(example.text), names)
            status, printed = 0, "".join(capfd.readouterr())
        else:
            continue
        assert "Traceback" not in printed, printed
        # An example may fail only with the message that the page shows.
        assert status == 0 or "shuttle: " in (example.output or ""), f"{example.text}{printed}"
        if example.output:
            assert_shown(example.output, COMPILING.sub("", printed))

    if needs_dask:
        given = [code for used, code in GIVEN.items() if re.search(rf"\b({used})\b", python)]
        printed = run_python(servers.local("\n".join([*given, python])), page.name)
        shown = [each.output for each in found if each.language == "python" and each.output]
        assert_shown("...".join(["", *shown, ""]), printed)


def test_the_other_pages_have_their_tests():
    assert all((ROOT / path).exists() for pair in RUN_ELSEWHERE.items() for path in pair)


def run_shell(text, capfd):
    """The last command's status, and what all printed. Only the last may fail."""
    text = text.replace("\\\n", "")
    status, printed = 0, ""
    capfd.readouterr()
    for command in [text] if SHELL_STATE.search(text) else filter(None, text.splitlines()):
        assert status == 0, printed
        unquoted = re.sub("'[^']*'|#.*", "", command)
        is_plain = not (SHELL_SYNTAX.search(unquoted) or SHELL_STATE.search(command))
        if command.startswith("shuttle ") and is_plain:
            status = run(shlex.split(command, comments=True)[1:])
        else:
            status = subprocess.call(["bash", "-euo", "pipefail", "-c", command])
        printed += "".join(capfd.readouterr())
    return status, printed


def run_python(script, file):
    code = f"compile({script!r}, {file!r}, 'exec', {ast.PyCF_ALLOW_TOP_LEVEL_AWAIT})"
    program = f"if waiting := eval({code}): asyncio.run(waiting)"
    done = subprocess.run([sys.executable, "-c", f"import asyncio\n{program}"], capture_output=True)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
    return done.stdout.decode()


def assert_shown(shown, printed):
    pattern = ".*".join(map(re.escape, re.split(r"\.\.\.", shown)))
    assert re.fullmatch(pattern, printed, re.DOTALL), f"shown:\n{shown}\nprinted:\n{printed}"
