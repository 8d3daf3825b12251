"""The status page in a real browser."""

import json
import re
import shutil
import threading

import dask.array as da
import dask.config
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import Error as BrowserError
from playwright.sync_api import expect

import shuttle
from shuttle.cli.main import run
from shuttle.errors import StoreError
from shuttle.jobs import Stage
from shuttle.jobs.plan import ExpectedStage
from tests.jobs.plans import OneStage, Transpose
from tests.monitoring.browser import bokeh, chromium
from tests.monitoring.prometheus import fetch, scrape, url_of
from tests.servers.fixtures import _serve
from tests.support.clusters import PATIENCE, ProcessCluster, wait_until
from tests.transfer.support import fill

FROM_AFAR = {"X-Real-Ip": "192.0.2.1"}
MARKUP = "<img src=x onerror=\"document.title='taken'\"><script>alert(1)<script>&amp;"

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    yield from _serve("Chromium", chromium(tmp_path_factory.mktemp("browser")))


@pytest.fixture
def page(browser):
    """With the `urls` that it asked for, and the `errors` that it logged."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.urls, page.errors = [], []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda message: page.errors.append(message.text))
        yield page


@pytest.fixture
def with_bokeh():
    yield from _serve("bokeh", bokeh())


def fact(page, section, name):
    return page.locator(f"{section} dt:text-is('{name}') + dd")


def test_commands_show_under_a_prefix_as_they_told_it_with_names_as_text(
    page, tmp_path, with_bokeh
):
    good, bad = tmp_path / "in.txt", tmp_path / f"{MARKUP}.jsonl"
    good.write_text("".join(f"{n * 7919 % 5000}\n" for n in range(5000)))
    bad.write_text('{"a": 1}\n' * 20_000 + "not JSON\n")
    flags = "--dashboard", "--dashboard-prefix", "a/b", "--store", tmp_path
    with ProcessCluster(*flags, workers=1, env=with_bokeh) as cluster:
        port = cluster.client.scheduler_info()["services"]["dashboard"]
        home = f"http://127.0.0.1:{port}/a/b"
        assert cluster.scheduler.expect(r"Status page at: (\S+)\n")[1] == f"{home}/shuttle"
        assert (
            "default-src 'none'" in page.goto(f"{home}/shuttle/").headers["content-security-policy"]
        )
        expect(page.locator("#jobs")).to_have_text("No job has run yet.")
        expect(page.locator("#workers tbody tr")).to_contain_text(cluster.workers[0].address)

        report = shuttle.sort(good, tmp_path / MARKUP, client=cluster.client, chunk_size="8K")
        expect(page.locator("#jobs tbody")).to_contain_text("succeeded")
        expect(page.locator("#jobs tbody")).to_contain_text(str(tmp_path / MARKUP))
        expect(page.locator("#job h2")).to_have_text(f"{report.job} → {tmp_path / MARKUP}")
        expect(page.locator("#job .bar[title^=sort]")).to_have_count(report.tasks["sort"].scheduled)
        expect(page.locator("#job .peaks > *")).to_have_count(report.tasks["merge"].total)

        expect(fact(page, "#job", "Throughput")).to_have_text(dict(report.rows())["Throughput"])
        expect(fact(page, "#job", "Ended")).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))

        copied = shuttle.copy(good, tmp_path / "copy", client=cluster.client)
        expect(page.locator("#job h2")).to_contain_text(copied.job)
        expect(fact(page, "#job", "Throughput")).to_have_text(dict(copied.rows())["Throughput"])

        with pytest.raises(shuttle.ShuttleError, match="20001") as failure:
            shuttle.sort(bad, tmp_path / "out.jsonl", by="a", client=cluster.client)
        expect(page.locator("#job .error")).to_have_text(str(failure.value))
        assert MARKUP in str(failure.value)
        page.get_by_role("link", name=report.job).click()
        expect(page.locator("#job h2")).to_contain_text(report.job)

        assert page.locator("main img, main script").count() == 0
        assert (page.title(), page.errors) == ("shuttle", [])
        assert all(url.startswith(f"{home}/shuttle") for url in page.urls)
        assert "shuttle_master 1" in fetch(page.get_by_text("Metrics").evaluate("a => a.href"))

        page.get_by_role("link", name="dashboard").click()
        page.wait_for_url(f"{home}/status", wait_until="domcontentloaded")
        page.locator(".navbar").get_by_role("link", name="Shuttle").click()
        expect(page.locator("#workers .healthy")).to_have_count(1)
        shuttle.uninstall(cluster.client)
        expect(page.get_by_role("alert")).to_contain_text("HTTP 404")
        bar = fetch(f"{home}/system")
        assert 'href="workers"' in bar and 'href="shuttle"' not in bar


def test_it_follows_a_running_job_and_keeps_the_selection(page, cluster, hand):
    hand.hold("begin", 0)
    job = cluster.job(Transpose(hand), detach=True)[1].job
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    expect(page.locator("#jobs tbody")).to_contain_text("0/1 in begin")
    expect(page.locator(".bar.running")).to_be_visible()
    expect(page.locator("#shuffles tbody")).to_contain_text(f"{job}-map")
    page.get_by_role("link", name=job).select_text()
    hand.let_go()
    expect(page.locator("#jobs tbody")).to_contain_text("succeeded")
    expect(page.locator(".bar.running")).to_have_count(0)
    expect(page.locator("#shuffles")).to_be_hidden()
    assert (page.evaluate("String(getSelection())"), page.errors) == (job, [])


class Outlined(Transpose):
    def outline(self):
        kinds = {"map": "map", "begin": "", "reduce": "reduce", "publish": ""}
        return [ExpectedStage(*each) for each in kinds.items()]


def test_a_job_shows_its_whole_way_its_wait_for_a_worker_and_a_scheduler_that_is_gone(
    page, start_cluster, hand
):
    cluster = start_cluster(1)
    hand.hold("begin", 0)
    cluster.job(Outlined(hand), detach=True)
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    expect(page.locator("#jobs tbody")).to_contain_text("50% 0/1 in begin")
    stages = page.get_by_role("region", name="Stages").locator("tbody tr")
    expect(stages).to_contain_text(["map6/6", "begin0/1", "reducenot begun", "publishnot begun"])
    expect(fact(page, "#job", "Left")).to_contain_text("about")
    expect(page.locator("#unwell")).to_be_hidden()
    home = page.get_by_role("link", name="dashboard").evaluate("a => a.href")
    assert cluster.workers[0].address in fetch(home)

    lost = cluster.workers[0].address
    cluster.run(cluster.scheduler.remove_worker(lost, stimulus_id="test"))
    expect(fact(page, "#job", "State")).to_have_text("waiting for a worker")
    expect(fact(page, "#job", "Left")).to_have_count(0)
    expect(page.locator("main > :first-child tbody")).to_contain_text(f"{lost}lost")
    cluster.add_worker()
    expect(fact(page, "#job", "State")).to_have_text("running")
    expect(page.locator("#summary")).to_contain_text("1 of 1 worker healthy")

    async def stop_answering():
        cluster.scheduler.http_server.stop()
        await cluster.scheduler.http_server.close_all_connections()

    cluster.run(stop_answering())
    expect(page.get_by_role("alert")).to_contain_text("The scheduler does not answer")
    expect(page.locator(".state")).to_have_text(["lost", "unknown", "unknown", "unknown"])
    expect(page.locator(".bar.running")).to_have_count(0)
    assert "healthy" not in page.locator("body").inner_text()


def test_a_scheduler_that_hangs_is_told_of_until_it_answers_again(page, cluster):
    page.clock.install()
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    expect(page.locator("#workers .healthy")).to_have_count(2)
    hung, freed = threading.Event(), threading.Event()

    def told(text):
        page.clock.run_for(1000)
        return text in page.locator("#trouble").text_content()

    cluster.scheduler.loop.add_callback(lambda: hung.set() or freed.wait(PATIENCE))
    try:
        assert hung.wait(PATIENCE)
        wait_until(lambda: told("The scheduler does not answer (nothing in 5 s)"))
        expect(page.get_by_role("alert")).to_be_visible()
        expect(page.locator(".state")).to_have_text(["unknown"] * 2)
        assert "healthy" not in page.locator("body").inner_text()
        assert page.title() == "No answer – shuttle"  # noqa: RUF001
        with page.expect_request(re.compile("status.json")):  # it gives that one up, and asks again
            wait_until(lambda: told("(nothing in 15 s)"))
    finally:
        freed.set()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#workers .healthy")).to_have_count(2)
    assert page.title() == "shuttle"


def test_a_copy_that_went_on_past_a_failure_is_incomplete(page, cluster, tmp_path, capsys):
    source, target = fill(tmp_path / "in", {"a": b"1", "b": b"2"}), tmp_path / "out"
    (target / "b").mkdir(parents=True)
    with pytest.raises(shuttle.ShuttleError, match="1 file failed") as failure:
        shuttle.sync(source, target, keep_going=True, client=cluster.client)
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    expect(page.locator("#jobs .state, #job .state")).to_have_text(["incomplete"] * 2)
    expect(page.locator("#job .error")).to_have_text(str(failure.value))
    where = "--scheduler", cluster.scheduler.address
    assert run(["jobs", "wait", failure.value.report.job, "--json", *where]) == 2
    told = json.loads(capsys.readouterr().out)
    assert (told["state"], told["error"]["kind"]) == ("incomplete", failure.value.kind)
    assert (page.locator(".succeeded").count(), page.errors) == (0, [])


def test_a_running_shuffle_stays_first_among_more_than_are_listed(page, cluster):
    def rechunked(number):
        return da.full((2, 2), number, chunks=(1, 2)).rechunk((2, 1), method="shuttle")

    release = distributed.Event(client=cluster.client)
    held = da.ones((3, 2), chunks=(1, 2)).map_blocks(held_until, release, meta=np.ones((0, 0)))
    slow = cluster.client.compute(held.rechunk((3, 1), method="shuttle"))
    try:
        page.goto(url_of(cluster.scheduler, "/shuttle"))
        rows = page.locator("#operations tbody tr")
        expect(rows).to_have_count(1)
        # Their results are kept, so these stay open.
        kept = cluster.client.persist([rechunked(number) for number in range(101)])
        distributed.wait(kept)
        expect(page.locator("#operations .scroll > p")).to_have_text("and 2 more")
        expect(page.locator("#operations .state")).to_have_text(["running", *["succeeded"] * 99])
        rows.first.get_by_role("link").click()
    finally:
        release.set()
    assert slow.result().sum() == 6
    expect(fact(page, "#operation", "State")).to_have_text("succeeded")
    expect(fact(page, "#operation", "Maps")).to_have_text("3/3")
    assert page.errors == []


def held_until(block, event, block_id=None):
    if block_id == (0, 0):
        distributed.secede()
        event.wait(PATIENCE)
    return block


def test_a_closed_cluster_shows_nothing_to_other_hosts(page, cluster, monkeypatch):
    url, server = url_of(cluster.scheduler, "/shuttle"), cluster.scheduler.http_server
    monkeypatch.setattr(server, "xheaders", True)  # so that a header can stand for the caller
    assert cluster.workers[0].address in fetch(f"{url}/status.json", headers=FROM_AFAR)
    monkeypatch.setattr(server, "address", "0.0.0.0")  # as Dask has it by default
    assert cluster.workers[0].address in fetch(f"{url}/status.json")
    page.set_extra_http_headers(FROM_AFAR)
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("This cluster is closed to the network")
    assert cluster.workers[0].address not in page.content()


REASON = f"{MARKUP}\n{'a long path/' * 100}: the cause comes last"


def refuse(attempt, item):
    raise StoreError(REASON)


def test_failed_attempts_are_a_table_with_whole_reasons_for_a_keyboard(page, cluster):
    with pytest.raises(StoreError) as failure:
        cluster.job(OneStage(Stage("write", refuse, [0], "write")))
    last = failure.value.report.attempts[-1]
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    table = page.get_by_role("region", name="Failed attempts")
    expect(table.locator("tbody tr")).to_have_count(failure.value.report.tasks["write"].failed)
    expect(page.locator("#job .error")).to_have_text(str(failure.value))
    cells = table.locator("tbody tr").first.locator("td").all_text_contents()
    assert cells[:3] == ["write 0", last.attempt, last.worker] and cells[4].endswith(REASON)

    page.get_by_role("region", name="Stages").focus()
    page.keyboard.press("Tab")
    with page.expect_response(re.compile("status.json")):  # the focus must outlive a refresh
        page.keyboard.press("End")
    wait_until(lambda: table.evaluate("it => it.scrollTop"))
    expect(table).to_be_focused()
    assert (page.locator("main img").count(), page.errors) == (0, [])


def test_an_idle_worker_that_cannot_use_its_store_is_failing(page, start_cluster, store):
    with dask.config.set({"shuttle.shuffle.probe-interval": 0.1}):
        cluster = start_cluster(1)
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    expect(page.locator("#workers .healthy")).to_have_count(1)
    shutil.rmtree(store)
    store.touch()
    expect(page.locator("#unwell tbody")).to_contain_text(f"failingcannot write {store}")
    assert scrape(cluster.scheduler)["shuttle_workers:failing"] == 1
    store.unlink()
    expect(page.locator("#unwell")).to_be_hidden()


def test_shuffles_are_named_and_stay_with_their_skew(page, cluster, monkeypatch):
    monkeypatch.setattr("shuttle.dataframe.join_exchange.SMALLEST_SHARE", 1)
    keys = np.where(np.arange(8000) % 2, 7, np.arange(8000))
    large = dd.from_pandas(pd.DataFrame({MARKUP: keys, "a": 1}), npartitions=8)
    small = dd.from_pandas(pd.DataFrame({MARKUP: np.arange(400), "b": 2}), npartitions=2)
    joined = large.merge(small, on=MARKUP, shuffle_method="shuttle", broadcast=False)
    assert len(cluster.client.compute(joined).result()) == 4200
    ordered = large.sort_values(MARKUP, shuffle_method="shuttle").map_partitions(len)
    assert cluster.client.compute(ordered).result().sum() == 8000
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    rows = page.locator("#operations tbody tr")
    expect(rows).to_contain_text([f"sort_values by {MARKUP}", *[f"merge on {MARKUP}"] * 2])
    expect(page.locator("#operation .peaks > *")).to_have_count(2 * 8)
    expect(page.locator("#operation")).to_contain_text(re.compile(r"read it: .* 1\.0\d. the mean"))
    expect(page.locator("#operation li")).to_contain_text("Cut even partitions")

    wait_until(lambda: not scrape(cluster.scheduler)["shuttle_shuffles_open"])
    rows.filter(has_text="Shared").get_by_role("link").press("Enter")
    expect(page.locator("#operation li")).to_contain_text(["Shared partition", "Left out 3,"])
    expect(page.locator("#operations .chosen a")).to_be_focused()
    expect(fact(page, "#operation", "Reducers")).to_have_text("8/8")
    expect(page.locator("#operation .peaks").first.locator(".heavy")).to_have_count(1)
    expect(page.locator("#operation .peaks").last.locator(".heavy")).to_have_count(0)

    columns = da.ones((8, 8), chunks=(1, 8)).rechunk((8, 2), method="shuttle")
    first = cluster.client.compute(columns.blocks[0, 0])
    expect(rows.first).to_contain_text("rechunk to 1 by 4 chunksstopped8/81/4")
    assert first.result().shape == (8, 2)
    assert (page.locator("main img").count(), page.errors) == (0, [])


def test_the_browser_enforces_the_policy(page, cluster):
    page.goto(url_of(cluster.scheduler, "/shuttle"))
    with pytest.raises(BrowserError, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    elsewhere = url_of(cluster.workers[0], "/health")
    with pytest.raises(BrowserError, match="Failed to fetch"):
        page.evaluate("url => fetch(url, {mode: 'no-cors'})", elsewhere)


def test_the_test_browser_resolves_no_name(page, cluster):
    with pytest.raises(BrowserError, match="NAME_NOT_RESOLVED"):
        page.goto(url_of(cluster.scheduler, "/shuttle").replace("127.0.0.1", "localhost"))
