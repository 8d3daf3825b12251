import os
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

from shuttle import __version__
from shuttle.cli.main import COMMANDS, run
from tests.support.clusters import PATIENCE

SHUTTLE = [sys.executable, "-m", "shuttle"]

# The real entry point, with one more command whose body a test supplies.
WITH_PROBE = """
import atexit, signal, sys, threading, time, types, click
from shuttle.cli import main

def say(word):
    print(word, flush=True)

def idle():
    while True:  # in short waits, as Python misses a signal that comes just before it blocks
        time.sleep(0.05)

@click.command()
def probe():
    exec(sys.stdin.readline().replace(";;", "\\n"), globals())

sys.modules["shuttle.cli.probe"] = types.SimpleNamespace(command=probe)
main.COMMANDS["probe"] = "probe"
sys.argv[1:] = ["probe"]
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.{hangup})
main.main()
"""


@pytest.fixture
def probe():
    started = []

    def start(*lines: str, hangup: str = "SIG_DFL") -> subprocess.Popen[str]:
        command = [sys.executable, "-c", WITH_PROBE.format(hangup=hangup)]
        process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True)
        started.append(process)
        print(";;".join(lines), file=process.stdin, flush=True)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def outcome(process: subprocess.Popen[str]) -> tuple[int, str, str]:
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out, err


def complaints(stderr: bytes) -> list[bytes]:
    """Standard error, less the notice that a first run gives."""
    return [line for line in stderr.splitlines() if b"compiling kernels" not in line]


def test_the_version_is_printed(capsys):
    assert run(["--version"]) == run(["sort", "--version"]) == 0
    assert capsys.readouterr().out == f"shuttle {__version__}\n" * 2


def test_help_lists_every_command(capsys):
    assert run([]) == 2
    assert run(["--help"]) == 0
    out, err = capsys.readouterr()
    assert all(f"\n  {name} " in text for name in COMMANDS for text in (out, err))


def test_an_unknown_command_is_named(capsys):
    assert run(["srot"]) == 2
    assert "shuttle: No such command 'srot'" in capsys.readouterr().err


def test_standard_input_is_sorted_to_standard_output():
    done = subprocess.run([*SHUTTLE, "sort"], input=b"b\n\xff\na", capture_output=True)
    assert (done.returncode, done.stdout, complaints(done.stderr)) == (0, b"a\nb\n\xff\n", [])


def test_a_small_sort_loads_no_cluster_or_store_library(tmp_path):
    (tmp_path / "in").write_text("b\na\n")
    command = [sys.executable, "-X", "importtime", "-m", "shuttle", "sort", tmp_path / "in"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in loaded
    assert not loaded & {"distributed", "fsspec", "s3fs", "pandas", "rich", "cryptography"}


def test_a_closed_pipe_ends_the_process_silently(tmp_path):
    (tmp_path / "in").write_text("b\na\n")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*SHUTTLE, "sort", tmp_path / "in"], stdout=writer, stderr=PIPE)
    os.close(writer)
    assert (done.returncode, complaints(done.stderr)) == (-signal.SIGPIPE, [])


@pytest.mark.parametrize("flag", ["-r", "--help"])
def test_a_full_standard_output_is_an_error_with_no_traceback(flag):
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*SHUTTLE, "sort", flag], input=b"a\n", stdout=full, stderr=PIPE)
    assert done.returncode == 2
    (message,) = complaints(done.stderr)
    assert message.startswith(b"shuttle: ")
    assert message.endswith(b"No space left on device")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_runs_the_cleanup_and_then_ends_the_process(probe, number):
    process = probe(
        "atexit.register(print, 'exited')",
        "try: say('ready'); idle()",
        "finally: say('cleaned')",
    )
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    assert outcome(process) == (-number, "cleaned\nexited\n", "")


@pytest.mark.parametrize(("later", "said"), [(0, "cleaned\n"), (5, "")])
def test_a_second_signal_cuts_the_cleanup_short_unless_it_is_an_echo(probe, later, said):
    process = probe(
        "time.monotonic = lambda: 100",
        "try: signal.raise_signal(15)",
        f"finally: time.monotonic = lambda: 100 + {later}; signal.raise_signal(15); say('cleaned')",
    )
    assert outcome(process) == (-signal.SIGTERM, said, "")


def test_a_signal_that_lands_in_a_finalizer_is_not_lost(probe):
    process = probe(
        "type('Doomed', (), {'__del__': lambda _: signal.raise_signal(15)})()",
        "threading.Event().wait()",
    )
    assert outcome(process) == (-signal.SIGTERM, "", "")


def test_a_hangup_is_ignored_under_nohup(probe):
    process = probe("signal.raise_signal(signal.SIGHUP); say('alive')", hangup="SIG_IGN")
    assert outcome(process) == (0, "alive\n", "")


def test_a_bug_shows_its_traceback_and_is_not_taken_for_disorder(probe):
    status, _, err = outcome(probe("1 / 0"))
    assert status == 2
    assert "ZeroDivisionError" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_sort_stopped_while_it_writes_leaves_no_scratch(tmp_path, number):
    store = tmp_path / "store"
    store.mkdir()
    (tmp_path / "in").write_bytes(b"".join(b"line %d\n" % n for n in range(300_000)))
    command = [*SHUTTLE, "sort", tmp_path / "in", "--chunk-size=1M", "-S1M", "-T", store]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE) as process:
        # The output is more than a pipe holds, so the sort cannot end by itself.
        assert process.stdout.readline() == b"line 0\n"
        assert list(store.iterdir())
        if number == signal.SIGPIPE:
            process.stdout.close()
        else:
            process.send_signal(number)
        assert complaints(process.stderr.read()) == []
    assert process.returncode == -number
    assert not list(store.iterdir())


@pytest.mark.parametrize("command", ["sort /dev/null", "cp /dev/null copy", "status"])
def test_a_malformed_config_file_is_named_with_no_traceback(command, tmp_path):
    (config := tmp_path / "bad.yaml").write_text("shuttle: {jobs")
    line, env = [sys.executable, "-m", "shuttle", *command.split()], {"DASK_CONFIG": str(config)}
    done = subprocess.run(line, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "bad.yaml" in done.stderr
    assert "Traceback" not in done.stderr
