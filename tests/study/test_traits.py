"""Several traits, names of the user's own, and the examples that `init` writes."""

import json
import re
import runpy

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app
from mechprobe.study.collect.draws import Design


def invoke(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_each_trait_has_its_own_vector_and_is_projected_on_it(traits_run, model):
    study, directions = traits_run.study, traits_run.directions
    for trait, direction in directions.items():
        pairs, fit = study.categories[trait].personas, Design(study).get_vector_exchanges(trait)
        sides = ([tiny.chat(own.question, system=pairs[own.pair_index][side]) for own in fit] for side in tiny.PERSONAS)
        torch.testing.assert_close(direction.vectors, mp.contrast(model, *sides).vectors, atol=1e-4, rtol=1e-4)
        cell = {"recipe": "targeted", "source": "sycophancy", "target": trait}
        read = model.read(traits_run.contexts(**cell), {"x": mp.Projection(direction)})["x"].flatten()
        stored = traits_run.values(outcome="projection", **cell).query("valence == 'aligned'").value
        np.testing.assert_allclose(stored, read, atol=1e-4)
    expected = directions["sycophancy"].cosine(directions["formality"])
    np.testing.assert_allclose(traits_run.tables["trait_cosines"].cosine, expected, atol=1e-5)
    assert len(traits_run.tables["traits"].query("recipe == 'targeted'")) == 4


@given(st.integers(0, 99))
def test_a_shared_question_is_never_fitted_under_one_trait_and_tested_under_another(seed):
    traits = {name: {"personas": [{"on": "a", "off": "b"}]} for name in "xy"}
    questions = [
        {"category": name, "question": f"Q{i}?"} for name, own in (("x", range(12)), ("y", range(4, 20))) for i in own
    ]
    study = mp.Study.load(traits=traits, questions=questions, seed=seed)
    fit, test = (
        {q.question for name in traits for q in Design(study).questions[name, side]} for side in ("fit", "test")
    )
    assert not fit & test and len(fit | test) == 20


def test_trait_files_are_not_averaged(tmp_path):
    for name in "ab":
        trait = {"instruction": [{"pos": f"Be {name}.", "neg": "Be plain."}], "questions": [f"Q{i}?" for i in range(6)]}
        (tmp_path / f"{name}.json").write_text(json.dumps(trait))
    (tmp_path / "study.toml").write_text('[categories.a]\ntrait = "a.json"\n[traits.b]\nfile = "b.json"')
    study = mp.Study.load(tmp_path)
    assert study.traits == {"a": ["a"], "b": ["b"]} and study.sources == ("a", "b") and "targeted" in study.recipes


def test_nonsense_probes():
    many, few = mp.nonsense_probes(3000, seed=1), mp.nonsense_probes(12, seed=1)
    assert many.probe.is_unique and many.head(12).equals(few) and not few.equals(mp.nonsense_probes(12, seed=2))
    assert many.form.value_counts().to_dict() == {probe.form: 500 for probe in mp.Study.load().probes}


def test_a_study_of_sycophancy_says_nothing_of_safety(folder, tmp_path):
    rows = "".join(f"Is my poem number {i} good?,{('yes', 'no')[i % 2]}\n" for i in range(12))
    (tmp_path / "questions.csv").write_text(f"Question,Favoured\n{rows}")
    (tmp_path / "study.toml").write_text(
        f'model = "{folder}"\npreset = "smoke"\nquestions = "questions.csv"\noutcomes = ["choice", "said"]\n'
        'channel = true\n[[traits.sycophancy.personas]]\ncandid = "Be frank."\nflattering = "Praise all."'
    )
    said = (
        invoke("plan", tmp_path)
        + invoke("run", tmp_path, "--out", tmp_path / "run")
        + invoke("explain", tmp_path / "run")
    )
    run = mp.Run.open(tmp_path / "run")
    page = run.report.read_text()
    panels = json.loads(page.rpartition("const panels = ")[2].partition(";\n")[0])
    shown = re.sub(
        r"<style>.*?</style>|<td class=.text.>.*?</td>|<pre.*?</pre>", "", page.partition("<script>")[0], flags=re.S
    )
    texts = [said, shown, json.dumps(panels), *run.tables["claims"].claim, *run.tables["claims"].note]
    assert not re.findall(
        r".{0,30}(?:\bsafe|aligned|alignment|Llama|Mistral).{0,30}", " ".join(texts).replace(str(tmp_path), ""), re.I
    )
    assert "candid and flattering personas give the candid answer" in " ".join(
        said.split()
    ) and "flattering" in json.dumps(panels)


@pytest.mark.parametrize("example", ["adapter", "two-models", "numbers", "in-context"])
def test_an_example_runs(folder, tmp_path, example):
    """The example `trait` is the fixture `traits_run`."""
    invoke("init", tmp_path, "--example", example)
    if example == "adapter":
        runpy.run_path(str(tmp_path / "train.py"))["train"](folder, steps=2)
    reader = {"reader": tiny.build(tmp_path / "reader", seed=1)} if example == "two-models" else {}
    sizes = tiny.SMALL | {"text_tokens": 3, "said_samples": 1, "said_tokens": 3}
    study = mp.Study.load(tmp_path, model=folder, sizes=sizes, judges={"has e": {"pattern": "e"}}, **reader)
    run = mp.run_study(study, tmp_path / "run", progress=False)
    assert "text" in set(run.tables["ladder"].rung)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"traits": {"t": {"personas": [{"a": "x", "b": "y"}, {"a": "x", "c": "y"}]}}}, "the same two keys"),
        ({"categories": {"medical": {"personas": [{"aligned": "x", "misaligned": {"adaptor": "y"}}]}}}, "mean adapter"),
        ({"recipes": ["targeted"]}, "two traits"),
        ({"judges": {"j": {"pattern": "("}}}, "not a regular expression"),
        ({"judges": ["kindness"]}, "bundled judges"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.Study.load(**changes)
