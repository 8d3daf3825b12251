"""The lint that keeps Dask's private names in shuttle/_dask.

A name is private if it begins with an underscore and Dask defines it, or if it is in `MACHINERY`.
Without types the lint cannot tell whose attribute `x._name` is. It takes it for Dask's unless the
same file sets such an attribute, or it is on `self` in a class that does not derive from Dask's.
"""

import ast
import re
from functools import cache
from pathlib import Path

import dask
import distributed
import pytest

import shuttle

SOURCE = Path(shuttle.__file__).parent
# These have no underscore, but are Dask's inner workings all the same.
MACHINERY = {
    *("stream_handlers", "stream_comms", "client_comms", "scheduler_comm", "batched_stream"),
    *("worker_send", "batched_send", "send_all", "periodic_callbacks", "http_application"),
    *("transitions", "handle_stimulus", "handle_task_finished", "new_task", "add_keys"),
    *("client_desires_keys", "client_releases_keys", "stimulus_retry", "preloads"),
}
INNER_MODULES = (
    "dask.dataframe.dask_expr",
    "distributed.batched",
    "distributed.threadpoolexecutor",
    "distributed.worker_state_machine",
)
# Dask has these too, but pandas and the standard library document them for their own objects.
OF_OTHERS = {"_constructor", "_replace", "_asdict", "_fields"}
OF_OTHERS_IN = {"failover/zookeeper.py": {"_connect"}}  # kazoo
ONLY_IN_PLUGIN = {"SchedulerPlugin", "WorkerPlugin", "add_plugin", "register_plugin"}


@cache
def private_names():
    definition = re.compile(r"\n *+(?:(?:async def|def|class) |self\.)?(_[A-Za-z]\w*) ?[(:=]")
    folders = (Path(package.__file__).parent for package in (dask, distributed))
    files = (file for folder in folders for file in folder.rglob("*.py"))
    texts = (file.read_text() for file in files if file.parent.name != "tests")
    return {name for text in texts for name in definition.findall(text)} - OF_OTHERS


def is_dask(module):
    return module.partition(".")[0] in ("dask", "distributed")


def is_private_path(path):
    hidden = any(re.match("_[A-Za-z]", part) for part in path.split("."))
    return is_dask(path) and (hidden or path.startswith(INNER_MODULES))


def offences(source):
    """The lines and names of what `source` uses of Dask's private names."""
    kinds = ast.Import, ast.ImportFrom, ast.ClassDef, ast.Attribute, ast.keyword, ast.Call
    nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, (*kinds, ast.Subscript))]
    found, of_dask = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                path = prefix + alias.name
                if is_private_path(path):
                    found.add((node.lineno, path))
                if is_dask(path) or path.startswith("shuttle._dask."):
                    of_dask.add(alias.asname or alias.name.partition(".")[0])

    own, excused = set(), set()
    for owner in (node for node in nodes if isinstance(node, ast.ClassDef)):
        members = {(node.lineno, name) for node in owner.body if (name := defined_by(node))}
        on_self = [node for node in ast.walk(owner) if is_on_self(node)]
        if any(root_of(base) in of_dask for base in owner.bases):
            # Dask's plugins have no private members. Of its other classes, any may be overridden.
            if not any(ast.unparse(base).endswith("Plugin") for base in owner.bases):
                found |= {(line, name) for line, name in members if name in private_names()}
                continue
        else:
            of_dask.discard(owner.name)
        own |= {name for _, name in members}
        own |= {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
        excused |= set(on_self)

    for node in nodes:
        for name in () if node in excused else used_by(node):
            is_theirs = name in private_names() or name in MACHINERY
            is_hidden = re.match("_[A-Za-z]", name) and root_of(node) in of_dask
            if is_hidden or (is_theirs and name not in own) or is_private_path(name):
                found.add((node.lineno, name))
    return sorted(found)


def defined_by(statement):
    target = getattr(statement, "targets", [getattr(statement, "target", statement)])[0]
    return getattr(target, "name", None) or getattr(target, "id", None)


def is_on_self(node):
    owner = node.value if isinstance(node, ast.Attribute) else None
    return getattr(getattr(owner, "func", owner), "id", None) in ("self", "cls", "super")


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def used_by(node):
    """Attributes, keywords, and the strings of `getattr(x, "_y")` and `vars(x)["_y"]`."""
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.keyword):
        return [node.arg] if node.arg and node.arg.startswith("_") else []
    texts = []
    if isinstance(node, ast.Call):
        function = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        if re.search("attr|import_module|resolve_name|methodcaller|operand", function):
            texts = node.args
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        texts = [node.slice] if re.search(r"vars\(|__dict__", ast.unparse(node.value)) else []
    return [text.value for text in texts if isinstance(getattr(text, "value", None), str)]


def files_outside(package):
    return [file for file in SOURCE.rglob("*.py") if SOURCE / package not in file.parents]


def test_private_names_of_dask_stay_in_one_package():
    found = [
        f"{file.relative_to(SOURCE)}:{line}: {name}"
        for file in files_outside("_dask")
        for line, name in offences(file.read_text())
        if name not in OF_OTHERS_IN.get(str(file.relative_to(SOURCE)), ())
    ]
    assert not found, "move these into shuttle/_dask:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from distributed.scheduler import _cull", "distributed.scheduler._cull"),
        ("import distributed.shuffle._core as core", "distributed.shuffle._core"),
        ("def f():\n from dask._expr import Expr", "dask._expr.Expr"),
        ("from distributed import worker_state_machine", "distributed.worker_state_machine"),
        ("importlib.import_module('dask._expr')", "dask._expr"),
        ("import dask\ndask.base._not_there_yet", "_not_there_yet"),
        ("scheduler._reschedule(key)", "_reschedule"),
        ("class A:\n def f(self): self._scheduler._reschedule()", "_reschedule"),
        ("step.frame._meta", "_meta"),
        ("getattr(client, '_send_to_scheduler')", "_send_to_scheduler"),
        ("vars(scheduler)['_TRANSITIONS_TABLE'] = {}", "_TRANSITIONS_TABLE"),
        ("Task(key, f, _data_producer=True)", "_data_producer"),
        ("worker.stream_handlers['op'] = f", "stream_handlers"),
        ("from distributed import Client\nclass A(Client):\n def _close(self): ...", "_close"),
        ("from shuttle._dask.expressions import Expr\nclass A(Expr):\n _meta = None", "_meta"),
        ("from distributed import Client\nclass A(Client):\n def f(self): self._close()", "_close"),
    ],
)
def test_the_lint_finds(source, name):
    assert [each for _, each in offences(source)] == [name]


def test_the_lint_leaves_our_own_names_and_public_ones_alone():
    source = """
from distributed import Scheduler

class Ours:
    def __init__(self, scheduler: Scheduler):
        self._name = scheduler.workers

    def __eq__(self, other):
        return self._name == other._name
"""
    assert offences(source) == []


def test_only_the_plugin_package_makes_plugins():
    def names(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        return {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}

    found = {
        str(file.relative_to(SOURCE))
        for file in files_outside("plugin")
        if re.search("Plugin|_plugin", file.read_text()) and names(file) & ONLY_IN_PLUGIN
    }
    assert found == {"session/local.py"}  # which adds the one plugin to a cluster of its own
