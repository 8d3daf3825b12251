"""Unpacks Debian packages and wheels into a cache."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("SHUTTLE_TEST_SERVERS") or Path(__file__).parents[2] / ".servers")


class UnavailableError(Exception):
    """A server cannot be installed on this machine."""


def installed(name: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` has filled: once, however many processes ask."""
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / name
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / "complete").touch()
    return folder


def unpack_debs(root: Path, *packages: str, dependencies: bool = True) -> None:
    """Unpack `packages` under `root`, with those that they need and the system lacks."""
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        # Package lists of our own are always fresh, and need no root.
        Path(scratch, "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-q", f"-oDir::State::lists={scratch}/lists", f"-oDir::Cache={scratch}"]
        _run(*apt, "update")
        wanted = set(packages)
        if dependencies:
            plan = _run(*apt, "install", "--simulate", "--no-install-recommends", *packages)
            wanted.update(re.findall(r"^Inst (\S+) \(", plan, re.MULTILINE))
        _run(*apt, "download", *wanted, cwd=scratch)
        for archive in Path(scratch).glob("*.deb"):
            _run("dpkg-deb", "--extract", archive, root)
    for link in [path for path in root.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        if target.is_absolute() and os.path.lexists(inside := root / target.relative_to("/")):
            link.unlink()
            link.symlink_to(inside)


def unpack_wheel(folder: Path, requirement: str) -> None:
    """Unpack one wheel, with nothing that it depends on."""
    arguments = ["install", "--quiet", "--no-deps", "--target", folder, requirement]
    if uv := shutil.which("uv") or shutil.which("uv", path=os.path.dirname(sys.executable)):
        _run(uv, "pip", *arguments, "--python", sys.executable)
    else:
        _run(sys.executable, "-m", "pip", *arguments)


def java() -> list[str]:
    """The command for a small Java machine that starts fast."""
    program = shutil.which("java")
    if not program:
        root = installed("java", lambda root: unpack_debs(root, "default-jre-headless"))
        program = str(next(root.glob("usr/lib/jvm/java-*/bin/java")))
    return [program, "-Xmx512m", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]


def _run(*command: str | Path, cwd: str | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise UnavailableError(f"installing it takes {command[0]}, which is missing") from None
    if done.returncode:
        raise UnavailableError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
    return done.stdout
