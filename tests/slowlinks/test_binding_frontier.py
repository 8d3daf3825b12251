"""The order in which waiting tasks come up for binding."""

from shuttle.slowlinks.placement import Distances, Frontier


class Task:
    state, priority = "waiting", None

    def __init__(self, *inputs):
        self.dependencies, self.dependents = set(inputs), set()
        for needed in inputs:
            needed.dependents.add(self)


def test_inputs_that_start_together_cost_their_user_one_forecast():
    parts = [Task() for _ in range(100)]
    total, forecasts = Task(*parts), []
    for part in parts:
        part.state = "queued"
    frontier = Frontier(lambda task: task.state == "processing", lambda t: forecasts.append(t) or 0)
    frontier.want([total])
    assert not list(frontier)

    for part in parts:
        part.state = "processing"
    for part in parts:
        frontier.placed(part)
    assert next(iter(frontier)) is total
    assert forecasts == [total]  # each one reads every input


def test_workers_that_are_not_yet_timed_count_as_far_as_the_scheduler():
    distances = Distances({"a": 0.1, "b": 0.03}.get)
    assert (distances.between("a", "b"), distances.between("a", "a")) == (0.1, 0)
    distances.note("a", "b", 0.001)
    assert distances.between("b", "a") == 0.001
