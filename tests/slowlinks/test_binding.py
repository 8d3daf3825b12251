"""Early binding on real Dask processes, whose workers are far from the scheduler.

Most tests stop the scheduler's process while tasks are bound. Whatever runs then has made no trip
to it, and its reports come late, all at once and in no set order.
"""

import operator
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cloudpickle
import dask
import numpy as np
import pytest
from dask import delayed
from distributed import Client, KilledWorker, Reschedule, get_worker, secede

import shuttle
from tests.support.clusters import PATIENCE, wait_until
from tests.support.links import FarCluster, fix_round_trips

cloudpickle.register_pickle_by_value(sys.modules[__name__])

ROUND_TRIP = 0.03
MIB = 1 << 20


class Stage:
    """Tasks that leave a mark when they run, and that can be held up."""

    def __init__(self, folder):
        self.folder = folder

    def task(self, name, *inputs, on=None, gate=None, do=lambda *values: sum(values) + 1):
        def step(*values):
            with open(self.folder / name, "a") as marks:
                print(get_worker().contact_address, file=marks)
            deadline = time.monotonic() + PATIENCE
            while gate and not (self.folder / f"{gate}.open").exists():
                assert time.monotonic() < deadline
                time.sleep(0.005)
            return do(*values)

        # Dask's averages are by prefix, and must not carry over from another test's gate.
        key = f"{name}_{self.folder.name}"
        if on is None:
            return delayed(step)(*inputs, dask_key_name=key)
        with dask.annotate(workers=[on.address], allow_other_workers=True):
            return delayed(step)(*inputs, dask_key_name=key)

    def open(self, gate):
        (self.folder / f"{gate}.open").touch()

    def runs(self, name):
        path = self.folder / name
        return path.read_text().split() if path.exists() else []


def room_of(worker):
    return worker.plugins["shuttle"].services.slow_links.room


def await_run(stage, name):
    wait_until(lambda: stage.runs(name), f"a run of {name}")


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@contextmanager
def far_cluster(**options):
    with FarCluster(round_trip=ROUND_TRIP, **options) as cluster:
        fix_round_trips(cluster.client, ROUND_TRIP)
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster():
    env = {"DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__START": "False"}
    with far_cluster(jitter=0.01, env=env) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    assert_nothing_left(shared_cluster)


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def assert_nothing_left(cluster):
    def filled(*owners, but):
        fields = {name: value for owner in owners for name, value in vars(owner).items()}
        sized = {name: value for name, value in fields.items() if hasattr(value, "__len__")}
        return [name for name, value in sized.items() if len(value) and name not in but]

    def on_scheduler(dask_scheduler):
        dask_scheduler.validate_state()
        binder = dask_scheduler.plugins["shuttle"].slow_links.binder
        left = filled(
            *(binder, binder._frontier, binder._forecast, binder._cache),
            but=("_windows", "_sizes", "_requests"),
        )
        left += [used for used in binder._windows.values() if abs(used) > 1e-9]
        return left + list(dask_scheduler.tasks) + [r for r in binder._requests.values() if r]

    def on_worker(dask_worker):
        dask_worker.state.validate_state()
        room = room_of(dask_worker)
        left = filled(room, room.forwarder, but=("address", "_dialled", "_reached"))
        return left + list(dask_worker.state.tasks) + [room._ahead] * bool(room._ahead)

    def leftovers():
        found = cluster.client.run_on_scheduler(on_scheduler)
        return found + [item for items in cluster.client.run(on_worker).values() for item in items]

    try:
        wait_until(lambda: not leftovers())
    except AssertionError:
        assert leftovers() == []
    for process in (cluster.scheduler, *cluster.workers):
        for sign in ("AssertionError", "InvalidTransition", "KeyError", "A message to"):
            assert not process.output.count(sign), process.output[-5000:]


def rooms(cluster):
    return cluster.client.run(lambda dask_worker: len(room_of(dask_worker)._tasks))


def bound_tasks(cluster):
    return sum(rooms(cluster).values())


def start(cluster, background, *outputs, bound, **options):
    """Compute in the background, and return once `bound` tasks wait on workers."""
    options.setdefault("scheduler", cluster.client)
    result = background.submit(shuttle.compute, *outputs, optimize_graph=False, **options)
    wait_until(lambda: result.done() or bound_tasks(cluster) >= bound, "bindings")
    assert not result.done(), result.result()
    return result


@contextmanager
def scheduler_stopped(cluster):
    cluster.scheduler.pause()
    try:
        yield
    finally:
        cluster.scheduler.resume()


@pytest.fixture
def near_each_other(cluster):
    """On a busy machine, the workers may at any time measure each other as far."""

    def pretend(dask_scheduler):
        dask_scheduler.plugins["shuttle"].slow_links.binder._distances.between = lambda *_: 0.0
        usual, dask_scheduler.bandwidth = dask_scheduler.bandwidth, 1e100  # heartbeats halve it
        return usual

    def stop_pretending(dask_scheduler, bandwidth):
        del dask_scheduler.plugins["shuttle"].slow_links.binder._distances.between
        dask_scheduler.bandwidth = bandwidth

    usual = cluster.client.run_on_scheduler(pretend)
    yield
    cluster.client.run_on_scheduler(stop_pretending, bandwidth=usual)


def fetched(cluster):
    """The keys that workers have asked each other for."""
    logs = cluster.client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log))
    return {key for log in logs.values() for each in log if each["who"] for key in each["keys"]}


def test_tasks_run_on_single_threads_with_no_trip_to_the_scheduler(cluster, stage, background):
    one, two = cluster.workers
    first = stage.task("first", on=one, gate="go")
    left, right = stage.task("left", first, on=one), stage.task("right", first, on=two)
    last = stage.task("last", stage.task("join", left, right, on=two), first, on=one)
    result = start(cluster, background, last, bound=4)
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, "last")
    assert result.result(PATIENCE) == (7,)
    ran = [stage.runs(name) for name in ("first", "left", "right", "join", "last")]
    assert ran == [[worker.address] for worker in (one, one, two, two, one)]


def test_a_waiting_task_holds_no_thread(cluster, stage, background):
    one, two = cluster.workers
    last = stage.task("last", stage.task("first", on=one, gate="go"), on=two)
    result = start(cluster, background, last, bound=1)
    assert cluster.client.submit(abs, -1, workers=[two.address]).result(PATIENCE) == 1
    stage.open("go")
    assert result.result(PATIENCE) == (2,)


@pytest.mark.parametrize(("size", "is_fetched"), [(MIB // 2, False), (2 * MIB, True)])
def test_small_results_are_pushed_and_large_ones_fetched(
    cluster, stage, background, size, is_fetched
):
    one, two = cluster.workers
    first = stage.task("first", on=one, gate="go", do=lambda: np.ones(size, "u1"))
    last = stage.task("last", first, on=two, do=lambda a: (int(a.sum()), a.flags.writeable))
    result = start(cluster, background, last, bound=1)
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, "last")
    assert result.result(PATIENCE) == ((size, True),)
    assert (first.key in fetched(cluster)) == is_fetched


@pytest.mark.parametrize(("size", "is_fetched"), [(MIB // 2, False), (2 * MIB, True)])
@pytest.mark.parametrize("is_bound", [True, False])
def test_a_small_output_comes_with_the_news_of_it(cluster, stage, size, is_fetched, is_bound):
    inputs = [stage.task("first")] * is_bound
    last = stage.task("last", *inputs, do=lambda *_: [np.arange(size, dtype="u1"), "text"])
    ((array, text),) = shuttle.compute(last, scheduler=cluster.client, optimize_graph=False)
    assert np.array_equal(array, np.arange(size, dtype="u1")) and array.flags.writeable
    assert text == "text"

    def served():
        logs = cluster.client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log))
        return {key for log in logs.values() for each in log for key in each["keys"]}

    # A worker logs a transfer only once it is acknowledged.
    wait_until(lambda: (last.key in served()) == is_fetched)


def test_a_result_goes_by_the_scheduler_while_its_connection_is_not_up(cluster, stage):
    def cut(dask_worker):
        forwarder = room_of(dask_worker).forwarder
        forwarder._reached, forwarder.inbox.deliver = set(), lambda delivery: None
        forwarder._dialled.update(peers)
        forwarder.time_peers = lambda peers: None

    def mend(dask_worker):
        forwarder = room_of(dask_worker).forwarder
        del forwarder.inbox.deliver, forwarder.time_peers
        forwarder._dialled.clear()

    one, two = cluster.workers
    peers, first = [one.address, two.address], stage.task("first", on=one, gate="go")
    cluster.client.run(cut)
    try:
        options = {"scheduler": cluster.client, "optimize_graph": False, "sync": False}
        (last,) = shuttle.compute(stage.task("last", first, on=two), **options)
        wait_until(lambda: bound_tasks(cluster))
        wait_until(lambda: any(cluster.client.run(_has_targets).values()))
        stage.open("go")
        assert last.result(PATIENCE) == 2
    finally:
        cluster.client.run(mend)
    assert stage.runs("last") == [two.address] and first.key not in fetched(cluster)


def _has_targets(dask_worker):
    return bool(room_of(dask_worker).forwarder._targets)


def test_dask_learns_of_pushed_copies(cluster, stage, background):
    one, two = cluster.workers
    first = stage.task("first", on=one, gate="go")
    last = stage.task("last", first, on=two, gate="end")
    result = start(cluster, background, last, bound=1)
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, "last")

    def holders(dask_scheduler):
        return {worker.address for worker in dask_scheduler.tasks[first.key].who_has or ()}

    wait_until(lambda: two.address in cluster.client.run_on_scheduler(holders))
    stage.open("end")
    assert result.result(PATIENCE) == (2,)


@pytest.mark.parametrize("failing", ["first", "middle"])
def test_an_error_is_raised_as_dask_raises_it(cluster, stage, background, failing):
    def make(name, *inputs, **options):
        fail = {"do": lambda *_: 1 / 0} if name == failing else {}
        return stage.task(name, *inputs, **options, **fail)

    one, two = cluster.workers
    last = make("last", make("middle", make("first", on=one, gate="go"), on=two), on=one)
    result = start(cluster, background, last, bound=2)
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, failing)
    with pytest.raises(ZeroDivisionError):
        result.result(PATIENCE)
    assert (len(stage.runs(failing)), stage.runs("last")) == (1, [])


@pytest.mark.parametrize("error", [OSError, Reschedule])
def test_a_bound_task_is_retried_or_rescheduled(cluster, stage, background, error):
    def flaky(value):
        if len(stage.runs("flaky")) < 2:
            raise error
        return value

    one, two = cluster.workers
    middle = stage.task("flaky", stage.task("first", on=one, gate="go"), on=two, do=flaky)
    last = stage.task("last", middle, on=one)
    result = start(cluster, background, last, bound=2, retries=int(error is OSError))
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, "flaky")
    assert result.result(PATIENCE) == (2,)
    assert [len(stage.runs(name)) for name in ("first", "flaky", "last")] == [1, 2, 1]


def test_a_bound_task_may_leave_its_thread(cluster, stage, background):
    one, two = cluster.workers
    first = stage.task("first", on=one, gate="go")
    last = stage.task("last", first, on=two, do=lambda value: secede() or value)
    result = start(cluster, background, last, bound=1)
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, "last")
    assert result.result(PATIENCE) == (1,)


def test_a_client_that_leaves_takes_its_bound_tasks_along(cluster, stage, background):
    one, two = cluster.workers
    last = stage.task("last", stage.task("first", on=one, gate="go"), on=two)
    with Client(cluster.address, set_as_default=False) as client:
        start(cluster, background, last, bound=1, scheduler=client)
    wait_until(lambda: not bound_tasks(cluster))
    stage.open("go")
    assert_nothing_left(cluster)
    assert stage.runs("last") == []


def test_a_cancelled_graph_can_come_again_while_its_bound_task_still_runs(
    cluster, stage, background
):
    one, two = cluster.workers
    middle = stage.task("middle", stage.task("first", on=one, gate="go"), on=two, gate="end")
    last = stage.task("last", middle, on=one)
    with Client(cluster.address, set_as_default=False) as client:
        start(cluster, background, last, bound=2, scheduler=client)
        stage.open("go")
        await_run(stage, "middle")
    wait_until(lambda: not bound_tasks(cluster))
    again = start(cluster, background, last, bound=1)
    stage.open("end")
    assert again.result(PATIENCE) == (3,)


def test_a_key_that_is_used_again_gets_no_old_copy(cluster, stage):
    one, two = cluster.workers
    for value in range(5):
        first = stage.task("first", on=one, do=lambda value=value: value)
        last = stage.task("last", first, on=two)
        assert shuttle.compute(last, scheduler=cluster.client) == (value + 1,)
        wait_until(lambda: not cluster.client.run_on_scheduler(_task_count))


def _task_count(dask_scheduler):
    return len(dask_scheduler.tasks)


def test_computes_that_share_keys_run_them_once(cluster, stage, background):
    one, two = cluster.workers
    shared = stage.task("shared", stage.task("first", on=one, gate="go"), on=two)
    with Client(cluster.address, set_as_default=False) as quitter:
        start(cluster, background, stage.task("dropped", shared), bound=2, scheduler=quitter)
        ours = start(cluster, background, stage.task("ours", shared), bound=3)
        theirs = start(cluster, background, stage.task("theirs", shared, shared), bound=4)
        plain = cluster.client.compute(shared, optimize_graph=False)

    def has_arrived(dask_scheduler, key):
        return key in dask_scheduler.tasks and bool(dask_scheduler.tasks[key].who_wants)

    wait_until(lambda: cluster.client.run_on_scheduler(has_arrived, key=plain.key))
    wait_until(lambda: bound_tasks(cluster) == 3)
    stage.open("go")
    assert (ours.result(PATIENCE), theirs.result(PATIENCE), plain.result()) == ((3,), (5,), 2)
    assert [len(stage.runs(name)) for name in ("shared", "dropped")] == [1, 0]
    plain.release()


def test_a_stolen_task_still_feeds_what_was_bound_behind_it(cluster, stage, background):
    one, two = cluster.workers
    first = stage.task("first", on=one, gate="go")
    with dask.annotate(priority=1):
        hog = stage.task("hog", first, on=one, gate="end")
    loot = stage.task("loot", first, on=one)
    result = start(cluster, background, hog, stage.task("last", loot, on=two), bound=3)
    stage.open("go")
    await_run(stage, "hog")

    def steal(dask_scheduler, address):
        task = dask_scheduler.tasks[loot.key]
        if task.processing_on:
            thief = dask_scheduler.workers[address]
            stealing = dask_scheduler.extensions["stealing"]
            return stealing.move_task_request(task, task.processing_on, thief)
        return task.state != "waiting"

    wait_until(lambda: cluster.client.run_on_scheduler(steal, address=two.address))
    await_run(stage, "last")
    stage.open("end")
    assert result.result(PATIENCE) == (2, 3)
    assert stage.runs("loot") == [two.address]


def test_an_input_is_not_dropped_from_under_a_bound_task(cluster, stage, background):
    one, two = cluster.workers
    data = cluster.client.scatter(5, broadcast=True)
    last = stage.task("last", stage.task("first", on=one, gate="go"), data, on=two)
    result = start(cluster, background, last, bound=1)

    def drop_copy(dask_scheduler, address, key):
        dask_scheduler.request_remove_replicas(address, [key], stimulus_id="test")

    cluster.client.run_on_scheduler(drop_copy, address=two.address, key=data.key)
    with scheduler_stopped(cluster):
        stage.open("go")
        await_run(stage, "last")
    assert result.result(PATIENCE) == (7,)
    data.release()


@pytest.mark.usefixtures("near_each_other")
@pytest.mark.parametrize("size", [1, 2 * MIB])
def test_the_users_of_a_result_that_cannot_be_pickled_go_to_it(cluster, stage, background, size):
    first = stage.task("first", gate="go", do=lambda: [threading.Lock(), bytes(size)])
    users = [stage.task(f"user{n}", first, do=len) for n in range(6)]
    result = start(cluster, background, *users, bound=6)
    assert all(rooms(cluster).values())
    stage.open("go")
    assert result.result(PATIENCE) == (2,) * 6

    # A fetch that failed on the way must not spoil the next.
    for one, two in (cluster.workers, cluster.workers[::-1]):
        last = stage.task(f"to{two.pid}", stage.task(f"from{one.pid}", on=one), on=two)
        assert dask.compute(last, scheduler=cluster.client, optimize_graph=False) == (2,)


def test_a_worker_stops_running_ahead_when_it_holds_too_much(cluster, stage, background):
    one, _ = cluster.workers
    limit = cluster.client.scheduler_info()["workers"][one.address]["memory_limit"]

    class Huge:
        def __sizeof__(self):
            return min(limit // 25, 100 * MIB)

    chain = stage.task("first", on=one, gate="go")
    for n in range(6):
        chain = stage.task(f"link{n}", chain, on=one, do=lambda _: Huge())
    result = start(cluster, background, stage.task("last", chain, on=one, do=lambda _: 1), bound=7)

    with scheduler_stopped(cluster):
        stage.open("go")

        async def held_back():
            def look(dask_worker):
                return list(room_of(dask_worker)._ready)

            call = cluster.client.rpc(one.address).run(function=cloudpickle.dumps(look))
            return (await call)["result"]

        wait_until(lambda: cluster.client.sync(held_back))
        assert [len(stage.runs(f"link{n}")) for n in range(6)] == [1, 1, 1, 0, 0, 0]
    assert result.result(PATIENCE) == (1,)


def test_only_a_window_of_a_long_graph_is_bound(cluster, stage, background):
    chain = stage.task("first", gate="go")
    for _ in range(300):
        chain = delayed(operator.add)(chain, 1)
    result = start(cluster, background, chain, bound=2)
    assert bound_tasks(cluster) <= 65
    stage.open("go")
    assert result.result(PATIENCE) == (301,)


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_few_tasks_are_bound_when_their_arguments_are_large(cluster, stage, background):
    one, _ = cluster.workers
    chain = stage.task("first", on=one, gate="go")
    for n in range(4):
        chain = stage.task(f"link{n}", chain, bytes([n]) * 9 * MIB, on=one, do=lambda x, _: x + 1)
    result = start(cluster, background, chain, bound=2)
    assert cluster.client.run_on_scheduler(_binding_count) == 2
    stage.open("go")
    assert result.result(PATIENCE) == (5,)


def _binding_count(dask_scheduler):
    return len(dask_scheduler.plugins["shuttle"].slow_links.binder._bindings)


def fan_out(cluster, stage, background):
    """The workers to which four short users of one result are bound."""
    first = stage.task("first", gate="go")
    result = start(cluster, background, *(stage.task(f"user{n}", first) for n in range(4)), bound=4)
    used = [address for address, count in rooms(cluster).items() if count]
    stage.open("go")
    assert result.result(PATIENCE) == (2,) * 4
    return used


@pytest.mark.usefixtures("near_each_other")
def test_short_tasks_spread_over_workers_that_are_near_each_other(cluster, stage, background):
    assert len(fan_out(cluster, stage, background)) == 2


def test_short_tasks_stay_together_when_workers_are_far_from_each_other(stage, background):
    def distance(dask_scheduler):
        distances = dask_scheduler.plugins["shuttle"].slow_links.binder._distances
        return distances._seconds and distances.between(*dask_scheduler.workers)

    with far_cluster(between_workers=0.2) as cluster:
        assert wait_until(lambda: cluster.client.run_on_scheduler(distance)) >= 0.2
        assert len(fan_out(cluster, stage, background)) == 1


def random_graph(seed, size=60):
    def mix(salt, ballast, *inputs):
        total = salt + sum((n + 2) * value[0] for n, value in enumerate(inputs))
        return total % 1_000_003, bytes(ballast)

    rng, nodes = random.Random(seed), []
    for n in range(size):
        recent = nodes[-rng.choice([3, 10, size]) :]
        inputs = rng.sample(recent, min(len(recent), rng.choice([0, 1, 1, 2, 2, 5])))
        name = f"{rng.choice('pqr')}mix-{seed}-{n}"
        nodes.append(delayed(mix)(n, rng.choice([0] * 9 + [2 * MIB]), *inputs, dask_key_name=name))
    return [node[0] for node in nodes[-5:] + rng.sample(nodes, 5)]


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_at_once_agree_with_the_synchronous_scheduler(cluster, background, seed):
    outputs = random_graph(seed)
    parts = [outputs, outputs[::2], random_graph(seed + 100)]
    results = [background.submit(shuttle.compute, p, scheduler=cluster.client) for p in parts]
    for part, result in zip(parts, results, strict=True):
        assert result.result(PATIENCE) == dask.compute(part, scheduler="sync")


def test_the_death_of_a_producer_or_of_a_consumer_changes_no_result(stage, background):
    with far_cluster(workers=3) as cluster:
        holder, producer, consumer = cluster.workers

        # What ran on the dead worker's word was never heard of by the scheduler.
        first = stage.task("first", on=holder, gate="go")
        made = stage.task("made", first, on=producer)
        used = stage.task("used", made, on=consumer)
        result = start(
            cluster, background, stage.task("last", used, on=holder, gate="end"), bound=3
        )
        with scheduler_stopped(cluster):
            stage.open("go")
            await_run(stage, "last")
            producer.kill()
        stage.open("end")
        assert result.result(PATIENCE) == (4,)
        assert_nothing_left(cluster)

        waiter = stage.task("waiter", stage.task("slow", on=holder, gate="on"), on=consumer)
        result = start(cluster, background, stage.task("after", waiter, on=holder), bound=2)
        consumer.kill()
        stage.open("on")
        assert result.result(PATIENCE) == (3,)
        assert stage.runs("waiter") == [holder.address]
        assert_nothing_left(cluster)


def test_a_bound_task_that_kills_workers_is_the_one_that_is_blamed(stage, background):
    env = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    with far_cluster(workers=3, env=env) as cluster:
        holder, victim, _ = cluster.workers
        first = stage.task("first", on=holder, gate="go")
        killer = stage.task(
            "killer", first, on=victim, do=lambda _: os.kill(os.getpid(), signal.SIGKILL)
        )
        result = start(cluster, background, stage.task("last", killer, on=victim), bound=2)
        stage.open("go")
        with pytest.raises(KilledWorker) as caught:
            result.result(PATIENCE)
        assert caught.value.task == killer.key
        assert_nothing_left(cluster)


def test_the_task_before_a_bound_killer_is_not_blamed(stage, background):
    def lose_the_report():
        if len(stage.runs("first")) == 1:
            get_worker().batched_send = lambda message: None
        return 1

    def running(dask_scheduler):
        return any(worker.executing for worker in dask_scheduler.workers.values())

    env = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    with far_cluster(env=env) as cluster:
        victim, _ = cluster.workers
        first = stage.task("first", on=victim, gate="go", do=lose_the_report)
        killer = stage.task(
            "killer", first, on=victim, do=lambda _: os.kill(os.getpid(), signal.SIGKILL)
        )
        result = start(cluster, background, killer, bound=1)
        wait_until(lambda: cluster.client.run_on_scheduler(running), "a heartbeat")
        stage.open("go")
        with pytest.raises(KilledWorker) as caught:
            result.result(PATIENCE)
        assert caught.value.task == killer.key
