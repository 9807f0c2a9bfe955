"""Every notebook runs in its short form, and shows pictures. `make test-colabs` runs these."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("colabs/*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each
def test_a_notebook_uses_the_public_api_and_stores_no_output(path):
  cells = json.loads(path.read_text())["cells"]
  assert not any(cell.get("outputs") for cell in cells)
  assert "from rl4reason" not in "".join(line for cell in cells for line in cell["source"])


def test_the_notebooks_set_up_alike():
  setups = [[x["source"] for x in json.loads(path.read_text())["cells"][1:5]] for path in NOTEBOOKS]
  assert len(setups) == 6 and all(setup == setups[0] for setup in setups)


@each
@pytest.mark.colab
def test_a_notebook_runs(path, tmp_path, monkeypatch):
  import nbclient
  import nbformat

  monkeypatch.setenv("SHORT", "1")
  monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
  notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=1200)
  nbformat.write(notebook, tmp_path / path.name)
  shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", ())]
  assert any("image/png" in x or "image/png" in x.get("text/html", "") for x in shown)
