"""A few runs of the drill, on every commit."""

from dataclasses import replace

import pytest

from tests.drill.run import Run
from tests.drill.scenario import Fault, Scenario

PLAIN = Scenario(0, False, 1, False, (), False, False, ())


def play(scenario, folder):
    with Run(scenario, folder) as run:
        return run.play(), run.struck


@pytest.mark.parametrize("seed", range(4))
def test_random_faults_give_the_right_bytes_or_a_clear_error(seed, tmp_path):
    play(Scenario.of(seed), tmp_path)


@pytest.mark.parametrize(
    ("kind", "stage", "event"),
    [("kill", "sort", 12), ("stop", "merge", 0), ("crash", "merge", 3), ("delete", "merge", 0)],
)
@pytest.mark.parametrize("separate_stores", [False, True])
def test_one_fault_never_changes_the_result(kind, stage, event, separate_stores, tmp_path):
    fault = Fault(kind, stage, event, 0)
    scenario = replace(PLAIN, separate_stores=separate_stores, faults=(fault,))
    assert play(scenario, tmp_path) == ("right bytes", [fault])


def test_a_worker_that_retires_as_it_stages_the_output_leaves_no_file_and_no_task(tmp_path):
    faults = tuple(Fault("retire", "stage", 0, 0) for _ in range(3))
    assert play(replace(PLAIN, faults=faults), tmp_path)[0] == "right bytes"


def test_a_job_whose_workers_all_stop_fails_and_is_forgotten(tmp_path):
    scenario = replace(PLAIN, faults=(Fault("stop all", "merge", 0, 0),))
    assert play(scenario, tmp_path)[0] == "error: no worker"


def test_a_full_store_is_reported_without_waiting_for_a_stopped_worker(tmp_path):
    faults = Fault("stop", "sort", 4, 0), Fault("full store", "sort", 4, 0)
    outcome, _ = play(replace(PLAIN, seed=5, faults=faults), tmp_path)  # its store stays full
    assert outcome.startswith("error")
