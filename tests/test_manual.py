"""The manual's commands and study files run. test_examples.py runs its Python."""

import re
import shlex
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app
from mechprobe.study.config.examples import write_example

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
MAX_WORD_COUNT = 11_000


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def list_commands(page):
    lines = (shlex.split(line, comments=True) for block in list_code_blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[0] == "mechprobe"]


def test_the_commands_of_the_page_on_studies_run_in_order(folder, tmp_path, monkeypatch):
    """A tiny model and tiny sizes replace those of the bundled study."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mechprobe.study.publishing.render_report", tiny.render_table_sizes)
    sizes = "".join(f"{key} = {value}\n" for key, value in tiny.SMALL.items())
    for words in list_commands(ROOT / "docs" / "study.md"):
        words = [str(folder) if word.startswith("HuggingFaceTB/") else word for word in words]
        words = ["3" if previous == "--draws" else word for previous, word in pairwise(["", *words])]
        result = CliRunner().invoke(app, words + ["--preset", "smoke"] * ("--model" in words), catch_exceptions=False)
        assert result.exit_code == 0, (words, result.output)
        if words[0] == "init":
            path = Path(words[1], "study.toml")
            text = path.read_text().replace("HuggingFaceTB/SmolLM3-3B", str(folder))
            path.write_text(f"{text}\n[sizes]\n{sizes}")
    assert mp.Run.open("runs/first").study.sizes.draws == 3 and Path("comparison.html").exists()


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.stem)
def test_a_pages_commands_have_known_options_and_its_study_files_load(page, tmp_path):
    for command, *arguments in list_commands(page):
        usage = CliRunner().invoke(app, [command, "--help"]).output
        assert all(f"{word} " in usage for word in arguments if word.startswith("--"))
    for index, block in enumerate(list_code_blocks(page, "toml")):
        path = write_example(tmp_path / str(index), "trait" if "traits" in tomllib.loads(block) else None)
        if "[[categories.medical" in block:
            questions = path.with_name("questions.csv")
            questions.write_text(re.sub(r"(?m)^(financial|sports),.*\n", "", questions.read_text()))
        path.write_text(block)
        assert not mp.Study.load(path).is_default(next(iter(tomllib.loads(block))))


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MAX_WORD_COUNT
