"""The tiers of shuttle's hooks into Dask: what each needs of Dask, and how it is undone."""

import contextlib
import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from shuttle.errors import ClusterError

logger = logging.getLogger(__name__)

METHOD = "shuttle"  # what users call the shuffle, beside Dask's "tasks" and "p2p"

_ABSENT = object()
_reported: set[str] = set()


class Tier:
    """Hooks that work together or not at all.

    `needs` gives, for each of Dask's modules and classes, the words that it must bear out:

    - `name`: it has that attribute, or its `__init__` sets it or uses that string.
    - `name(a,b)`: that function or class can be called with just these keywords.
    - `name=a,b`: that attribute is this list of strings.
    - `one|other`: either word holds.
    """

    def __init__(self, name: str, loss: str, needs: Mapping[str, str]) -> None:
        self.name = name
        self.loss = loss
        self.needs = needs
        self._undos: dict[object, list[Callable[[], None]]] = {}

    def probe(self) -> str | None:
        """Why this tier is off with this process's Dask, or None if it can be applied."""
        for path, words in self.needs.items():
            for word in words.split():
                if not _bears_out(path, word):
                    name = word.partition("(")[0].partition("=")[0]
                    return (
                        f"shuttle's {self.name} tier is off, as {path.replace(':', '.')}.{name} "
                        f"has changed in this Dask: {self.loss}. "
                        "Upgrade shuttle, or use an earlier Dask"
                    )
        return None

    def is_usable(self) -> bool:
        """Probe, and log a failure."""
        if problem := self.probe():
            report(problem)
        return not problem

    def require(self) -> None:
        if problem := self.probe():
            raise ClusterError(problem)

    def apply(self, scope: object, owner: Any, name: str, hook: object) -> Callable[[], None]:
        """Set an attribute of `owner`, or an item if it is a dict, until `undo(scope)`.

        `scope` is a scheduler or a worker, or None for the whole process. Gives a function that
        undoes this hook alone.
        """
        is_dict = isinstance(owner, dict)

        def present() -> object:
            if name in ("__code__", "__kwdefaults__"):
                return getattr(owner, name)
            return (owner if is_dict else vars(owner)).get(name, _ABSENT)

        before = present()
        put, drop = (dict.__setitem__, dict.__delitem__) if is_dict else (setattr, delattr)

        def undo() -> None:
            # Another library may have put its own hook around this one, and must not lose it.
            if present() is hook:
                drop(owner, name) if before is _ABSENT else put(owner, name, before)
            with contextlib.suppress(KeyError, ValueError):
                self._undos[scope].remove(undo)
                if not self._undos[scope]:
                    del self._undos[scope]

        put(owner, name, hook)
        self._undos.setdefault(scope, []).append(undo)
        return undo

    def wrap(self, function: Any, hook: Callable[..., Any]) -> None:
        """Have `function`, which has no closure, call `hook` with its old self and its arguments.

        The function itself changes, since programs import it by name before they call `install`.
        """
        old = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        old.__kwdefaults__ = function.__kwdefaults__
        self.apply(None, function, "__wrapped__", old)  # for its signature
        hooked = {**(old.__kwdefaults__ or {}), "_hook": functools.partial(hook, old)}
        self.apply(None, function, "__kwdefaults__", hooked)
        self.apply(None, function, "__code__", _call_hook.__code__)

    def is_applied(self, scope: object) -> bool:
        return scope in self._undos

    def undo(self, scope: object) -> None:
        while scope in self._undos:
            self._undos[scope][-1]()


def _call_hook(*args: Any, _hook: Callable[..., Any], **kwargs: Any) -> Any:
    return _hook(*args, **kwargs)


def report(problem: str) -> None:
    """Log that a tier is off, once in this process."""
    if problem not in _reported:
        _reported.add(problem)
        logger.warning("%s", problem)


def _bears_out(path: str, word: str) -> bool:
    if "|" in word:
        return any(_bears_out(path, each) for each in word.split("|"))
    try:
        owner = pkgutil.resolve_name(path)
        if "=" in word:
            name, _, items = word.partition("=")
            return list(getattr(owner, name)) == items.split(",")
        if "(" in word:
            name, _, keywords = word.removesuffix(")").partition("(")
            function = getattr(owner, name)
            unbound = [None] if inspect.isclass(owner) and inspect.isfunction(function) else []
            inspect.signature(function).bind(*unbound, **dict.fromkeys(keywords.split(",")))
            return True
        return hasattr(owner, word) or any(word in _words_of_init(base) for base in owner.__mro__)
    except (ImportError, AttributeError, TypeError, ValueError):
        return False


def _words_of_init(owner: Any) -> list[object]:
    code = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    if code is None:
        return []
    keys = [key for each in code.co_consts if isinstance(each, tuple) for key in each]
    return [*code.co_names, *code.co_consts, *keys]


CORE = Tier(
    "core",
    "shuttle cannot run on a cluster",
    {
        "distributed:Scheduler": """
            _create_taskstate_from_graph(start,dsk,keys,ordered,client,annotations_by_type,\
global_annotations,stimulus_id,submitting_task,span_metadata) _track_retire_worker
            client_releases_keys(keys,client) worker_send(worker,msg) stream_comms client_comms
            stream_handlers keep-alive periodic_callbacks start_http_server""",
        "distributed:Worker": "batched_send batched_stream stream_handlers extensions",
        "distributed:Client": "_send_to_scheduler(msg) _close(fast) _reconnect scheduler_comm",
        "distributed.batched:BatchedSend": "interval next_deadline waker",
        "distributed.client": "_maybe_call_security_loader(address)",
        "distributed.comm.core:Comm": "handshake_info handshake_configuration",
        "distributed.comm.inproc:Manager": "_ip",
        "distributed.preloading:PreloadManager": "_preloads",
        "distributed.spans": "SpanMetadata",
        "distributed.threadpoolexecutor": "thread_state",
        "distributed.versions": "get_system_info get_package_info",
    },
)

GRAPHS = Tier(
    "graphs",
    "dataframes, bags, arrays and open_shuffle cannot shuffle through shuttle",
    {
        "distributed:Scheduler": """
            _generate_taskstates(keys,dsk,computation) _clear_task_state new_task(key,spec,state)
            transitions(recommendations,stimulus_id) stimulus_queue_slots_maybe_opened(stimulus_id)
            handle_task_finished add_keys(worker,keys) stimulus_retry(keys)
            client_desires_keys(keys,client)""",
        "distributed.scheduler": """
            _cull(dsk,keys) TaskState(key,run_spec,state,group,validate) TaskGroup(name,prefix)
            TaskPrefix(name)""",
        "distributed.scheduler:TaskState": """
            waiters waiting_on who_wants run_id has_lost_dependencies exception_blame
            worker_restrictions loose_restrictions""",
        "dask.task_spec": "DataNode(key,value)",
        "dask.task_spec:Task": "_dependencies _data_producer fuse substitute",
    },
)

_PLANNER = "dask.dataframe.dask_expr"
FRAMES = Tier(
    "frames",
    'Dask will refuse the shuffle method "shuttle"',
    {
        "dask._expr:Expr": """
            _parameters _defaults _name _meta _lower _layer _task(key,index)
            _simplify_up(parent,dependents) optimize walk substitute substitute_parameters""",
        "dask.dataframe.core": "_concat",
        f"{_PLANNER}._collection": "new_collection merge FrameBase",
        f"{_PLANNER}._expr": "Assign Filter Fused Head Projection Tail optimize_blockwise_fusion",
        f"{_PLANNER}._expr:Expr": """
            _divisions _is_length_preserving unique_partition_mapping_columns_from_shuffle""",
        f"{_PLANNER}._expr:Blockwise": "_args _blockwise_arg(arg,i) _broadcast_dep(dep)",
        f"{_PLANNER}._expr:PartitionsFiltered": "_filtered_task(name,index) _partitions",
        f"{_PLANNER}._indexing": "LocSlice LocUnknown",
        f"{_PLANNER}._merge": "BlockwiseMerge BroadcastJoin",
        f"{_PLANNER}._merge:Merge": """
            _bcast_left _bcast_right _is_single_partition_broadcast is_broadcast_join broadcast_side
            _on_condition_already_partitioned(expr,on)|_on_condition_alread_partitioned(expr,on)
            kwargs
            _parameters=left,right,how,left_on,right_on,left_index,right_index,suffixes,indicator,\
shuffle_method,_npartitions,broadcast""",
        f"{_PLANNER}._reductions:NFirst": "reduction_chunk reduction_aggregate chunk_kwargs",
        f"{_PLANNER}._repartition": "Repartition RepartitionDivisions",
        f"{_PLANNER}._shuffle": "ShuffleBase SortIndexBlockwise",
        f"{_PLANNER}._shuffle:RearrangeByColumn": """
            _partitioning_index _parameters=frame,partitioning_index,npartitions_out,ignore_index,\
method,options,index_shuffle,original_partitioning_index""",
        f"{_PLANNER}._shuffle:SetIndex": """
            _npartitions_input other npartitions
            _parameters=frame,_other,drop,user_divisions,partition_size,ascending,npartitions,\
upsample,shuffle_method,append,options""",
        f"{_PLANNER}._shuffle:SetIndexBlockwise": """
            _parameters=frame,other,drop,new_divisions,append""",
        f"{_PLANNER}._shuffle:_SetIndexPost": """
            _parameters=frame,index_name,drop,set_name,column_dtype,computed_divisions,\
user_divisions""",
        f"{_PLANNER}._shuffle:SortValues": """
            _divisions_ascending _npartitions_input sort_function sort_function_kwargs
            _parameters=frame,by,ascending,na_position,npartitions,partition_size,sort_function,\
sort_function_kwargs,upsample,ignore_index,shuffle_method,options""",
        f"{_PLANNER}._shuffle:SortValuesBlockwise": "_parameters=frame,sort_function,sort_kwargs",
        f"{_PLANNER}.io": "BlockwiseIO FromGraph",
    },
)

ARRAYS = Tier(
    "arrays",
    'Dask will refuse the rechunk method "shuttle"',
    {
        "dask.array.rechunk": "rechunk(x,chunks,threshold,method)",
        "dask.array.core": "concatenate_shaped(arrays,shape)",
        "dask.array.core:Array": "_meta",
        "dask.array.chunk": "getitem",
        "distributed.shuffle": "rechunk_p2p(x,chunks,threshold)",
    },
)

# Probed only where Dask's dashboard runs, as it needs bokeh. So it is not among `TIERS`.
DASHBOARD = Tier(
    "dashboard",
    "Dask's dashboard has no link to the status page",
    {
        "bokeh.application:Application": "handlers",
        "bokeh.application.handlers.function:FunctionHandler": "_func",
        "distributed.dashboard.scheduler": "template_variables(scheduler)",
    },
)

SLOW_LINKS = Tier(
    "slow links",
    "far workers wait for the scheduler, as they do without shuttle",
    {
        "distributed:Scheduler": """
            _TRANSITIONS_TABLE _add_to_processing(ts,ws,stimulus_id) _reschedule(key,stimulus_id)
            decide_worker_rootish_queuing_enabled is_rootish(ts) valid_workers(ts) queued
            transitions(recommendations,stimulus_id) stimulus_queue_slots_maybe_opened(stimulus_id)
            add_keys(worker,keys) remove_worker(address,stimulus_id,expected) unregister
            task-finished task-erred long-running reschedule gather(keys,serializers)""",
        "distributed.scheduler:TaskState": "run_id suspicious",
        "distributed.shuffle._core": "P2PBarrierTask",
        "distributed:Worker": """
            handle_stimulus execute(key,stimulus_id) gather_dep update_data(data) free-keys
            remove-replicas""",
        "distributed.worker_state_machine": """
            ComputeTaskEvent(key,run_id,who_has,nbytes,actor,stimulus_id,run_spec,priority,\
resource_restrictions,annotations,span_id) FreeKeysEvent(keys,stimulus_id)
            RefreshWhoHasEvent(who_has,stimulus_id) GatherDepFailureEvent""",
    },
)

# Not probed, as that would import what the program may never use: see `reminders`.
REMINDERS = Tier("reminders", "", {})

TIERS = CORE, GRAPHS, FRAMES, ARRAYS, SLOW_LINKS
