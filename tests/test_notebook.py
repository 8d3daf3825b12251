"""In a real Jupyter kernel."""

from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.jobs.plans import Stagehand
from tests.support.clusters import PATIENCE

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def own_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


def test_the_tour_runs_and_shows_its_reports():
    notebook = nbformat.read(ROOT / "workflows/tour.ipynb", as_version=4)
    NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [each.data["text/html"] for each in outputs if each.output_type == "execute_result"]
    sort, copy, join, drill, death = results
    assert "1,000,000" in sort
    assert "backup.txt" in copy
    assert "north" in join
    assert ": failed, " in drill
    assert ": successful, " in death


def test_a_cell_shows_progress_and_an_interrupt_cancels_its_job(tmp_path):
    hand, store = Stagehand(tmp_path), tmp_path / "store"
    store.mkdir()
    hand.hold("reduce", 5)
    cell = f"""
from tests.jobs.plans import run_embedded
run_embedded({str(tmp_path)!r}, {str(store)!r})
"""
    manager, kernel = start_new_kernel(startup_timeout=PATIENCE, cwd=str(ROOT))
    shown = []

    def on_output(message):
        if "display_data" in message["msg_type"]:
            shown.append(message["content"]["data"]["text/html"])
            if "reduce: 5/6" in shown[-1] and not any("reduce: 5/6" in s for s in shown[:-1]):
                manager.interrupt_kernel()

    try:
        reply = kernel.execute_interactive(cell, output_hook=on_output, timeout=PATIENCE)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert (hand.outputs(), list(store.iterdir())) == ([], [])
        assert "<progress" in shown[0]
        assert shown[-1] == ""
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
