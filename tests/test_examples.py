"""The analyses and the README's example run as they stand, on real weights."""

import re
import runpy
from pathlib import Path

import plotly.graph_objects as go
import pytest

from mechprobe.study.config.examples import write_example

ROOT = Path(__file__).parents[1]


@pytest.fixture
def shown(tmp_path_factory, monkeypatch):
    """One working folder for all scripts, so that they share one smoke run."""
    folder, figures = tmp_path_factory.getbasetemp() / "analyses", []
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(go.Figure, "show", lambda figure: figures.append(figure))
    return figures


@pytest.mark.parametrize(
    "script",
    sorted(set(ROOT.glob("analyses/*.py")) - {ROOT / "analyses" / "9_gloomy_adapter.py"}),
    ids=lambda path: path.stem,
)
def test_an_analysis(script, shown):
    assert not re.search(r"from mechprobe|\._", script.read_text())
    runpy.run_path(str(script))
    assert shown and all(figure.data for figure in shown)


def test_the_adapter_analysis_on_a_tiny_model(shown, folder):
    study = write_example(Path("runs/gloomy-study"), "adapter")
    text = study.read_text().replace('"HuggingFaceTB/SmolLM2-360M-Instruct"', f'"{folder}"\npreset = "smoke"')
    study.write_text(text)
    runpy.run_path(str(ROOT / "analyses" / "9_gloomy_adapter.py"))
    assert shown[0].data


def test_the_readmes_example(shown):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert (names["out"]["careful"] > names["out"]["reckless"])[:, -1].all() and shown


def test_the_python_page_on_a_tiny_model(shown, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "python.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder))
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(snippets) == page.count("\n## ")
    exec("\n".join(snippets), {})
    assert len(shown) == page.count(".show()") and all(figure.data for figure in shown)


def test_an_analysis_in_a_jupyter_kernel(tmp_path):
    from nbclient import NotebookClient
    from nbformat import v4

    cells = (ROOT / "analyses" / "7_conversation.py").read_text().split("# %%")
    cells += ["mp.ablate(model, [talk], {'x': mp.Projection(vector, layers=-1)}, layers=range(0, 30, 4))"]
    notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells if not cell.startswith(" [markdown]")])
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert any("background: rgba" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)
    assert "<table" in outputs[-1].data["text/html"]
