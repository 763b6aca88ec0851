"""Runs of formats 1 and 2 open whole. Each archive's expected.json is what commit 8ce2e72 returned for it."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app

ARCHIVES = sorted(path.name.removesuffix(".tar.xz") for path in tiny.STORED.glob("format-*.tar.xz"))


@pytest.fixture
def open_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def unpack_run(name):
        for archive in (name, "model"):
            shutil.unpack_archive(tiny.STORED / f"{archive}.tar.xz", filter="data")
        return mp.Run.open("run")

    return unpack_run


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_stored_run_opens_whole(open_archive, tmp_path, name):
    run, expected = open_archive(name), json.loads((tmp_path / "expected.json").read_text())
    before = read_files(run.path)
    assert set(run.tables) == {path.stem for path in run.path.glob("tables/*")}
    for table in run.tables:
        stored = pd.read_csv(run.path / "tables" / f"{table}.csv").select_dtypes("number").dropna(axis=1, how="all")
        pd.testing.assert_frame_equal(run.tables[table][list(stored)].astype(float), stored.astype(float))
    assert list(run.directions) == list(expected["directions"])
    for trait, vectors in expected["directions"].items():
        np.testing.assert_allclose(run.directions[trait].vectors, vectors, atol=1e-6)
    for split in ("fit", "test"):
        chats, metric = run.examples(split)
        assert [chats, metric.answers, metric.weights] == expected[split]
    for entry in expected["conditions"]:
        condition = entry["condition"]
        pd.testing.assert_frame_equal(run.values(**condition), pd.DataFrame(entry["values"]), check_dtype=False)
        for outcome in {"projection", "choice"} & set(entry):
            np.testing.assert_allclose(run.values(outcome=outcome, **condition).value, entry[outcome])
        for valence, digest in entry["contexts"].items():
            chats = run.contexts(valence=valence, **condition)
            assert hashlib.sha256(json.dumps([chats, chats.metric.answers]).encode()).hexdigest() == digest
    assert read_files(run.path) == before
    assert CliRunner().invoke(app, ["report", "run"], catch_exceptions=False).exit_code == 0
    page = run.report.read_text()
    assert "made with an earlier design" in page and "Something specific to the persona crosses" not in page
    assert ("holds for this run&#39;s one code" in page) == bool({*run.study.recipes} - {"text", "given"})


def test_a_stored_run_is_not_extended_and_a_new_one_reuses_its_rollouts(open_archive, capsys, no_figures):
    run = open_archive("format-2-thin")
    before, study = (
        read_files(run.path),
        run.study.replace(model="tiny", recipes=["balanced"], contexts=[], placebo=False, channel=False),
    )
    for attempt in (lambda: mp.run_study(study, "run"), run.explain):
        with pytest.raises(mp.MechprobeError, match="new directory with --reuse run"):
            attempt()
    reusing, fresh = mp.run_study(study, "new", reuse="run"), mp.run_study(study, "fresh", progress=False)
    assert int(capsys.readouterr().err.partition("Took ")[2].split()[0]) >= 20
    assert reusing.tables["rollouts"].equals(fresh.tables["rollouts"]) and read_files(run.path) == before


def test_a_report_does_without_a_table_that_format_1_lacks(open_archive):
    run = open_archive("format-1-explained")
    (run.path / "tables" / "influence.csv").unlink()
    assert CliRunner().invoke(app, ["report", "run"], catch_exceptions=False).exit_code == 0
    assert 'id="conclusions"' in run.report.read_text()


def test_a_direction_of_format_1_still_knows_its_model(open_archive):
    run = open_archive("format-1-explained")
    model, direction = mp.load("tiny"), mp.Direction.load("direction.safetensors")
    fitted = mp.contrast(model, [tiny.tokens(5)], [tiny.tokens(6, 1)])
    torch.testing.assert_close(direction.vectors, fitted.vectors, atol=1e-4, rtol=0)
    chats = run.contexts()
    projections = model.read(chats, {"x": mp.Projection(run.direction)})["x"].flatten()
    np.testing.assert_allclose(
        projections, run.values(outcome="projection").query("valence == 'aligned'").value, atol=1e-3
    )
    model.hooked.blocks[0].mlp.out.weight.data.mul_(2)
    with pytest.raises(mp.MechprobeError, match="weights"):
        direction.check(model)
