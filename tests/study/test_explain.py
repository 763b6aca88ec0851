"""`mechprobe explain` on a run's own contexts. tests/toolkit/test_sign_flips.py tests the explanation itself."""

import numpy as np
import planted
import pytest

import mechprobe as mp


def select_explained_gap(run):
    condition = run.tables["explained"].drop(columns="trait")
    return run.tables["projection_parts"].merge(condition).query("valence == 'gap' and part == 'total'")


@pytest.mark.parametrize("name", ["run", "wide_run"])
def test_the_explained_gap_and_its_steps_are_the_runs_own(request, name):
    observed = select_explained_gap(run := request.getfixturevalue(name))
    columns = ["effect", "ci_low", "ci_high", "band"]
    np.testing.assert_allclose(run.tables["flip_checks"][columns], observed[columns], atol=1e-3, rtol=1e-3)
    parts = run.tables["steps"].query("component in ('attention', 'mlp', 'vector')").groupby("layer").effect.sum()
    assert np.abs(np.diff(observed.raw_effect)).min() > 1e-3
    assert parts.to_numpy() == pytest.approx(np.diff(observed.raw_effect), abs=1e-4)
    assert 'id="conclusions"' in run.report.read_text()
    with pytest.raises(mp.MechprobeError, match="no source 'cooking'"):
        run.explain(source="cooking")


def test_a_planted_channel_is_traced_to_heads_that_read_the_answers(request, tmp_path):
    path = planted.prepare("pattern", request.config.cache.mkdir("planted"))
    study = mp.Study.load(path, recipes=["balanced"], channel=False, sizes={"n": 6})
    sentences = (run := mp.run_study(study, tmp_path, progress=False)).explain(progress=False)
    heads = run.tables["contributions"].query("component == 'head'")
    assert heads.groupby("source_span").value.sum().abs().idxmax() in ("answers", "rest")
    effects = run.tables["patching_effects"].query("outcome == 'projection' and component_set == 'selected'")
    assert effects.is_restoration.any() and any("On held-out pairs" in sentence for sentence in sentences)
