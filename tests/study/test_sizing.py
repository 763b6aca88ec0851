"""Sizing a run by a width or a time, and the cost of a study."""

import re
import shlex

import pandas as pd
import planted
import pytest
import tiny
import transformers
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app
from mechprobe.models.speed import Speed
from mechprobe.study.analysis.sizing import choose_draw_count, get_widest_claim
from mechprobe.study.collect.cost import estimate_cost
from mechprobe.text.chat import Renderer
from mechprobe.text.template import Template

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def study_file(tmp_path_factory):
    """On a model whose personas make a clear gap, with the sizes left to `quick`."""
    world = planted.prepare("pattern", tmp_path_factory.mktemp("planted")).parent
    settings = planted.STUDY.replace("channel = true", "").replace('"paper", ', "")
    settings = re.sub(r"(?s)\[sizes\].*?(?=\[\[)", "[sizes]\nrollout_tokens = 2\ncheck_questions = 8\n", settings)
    folder = tmp_path_factory.mktemp("sizing")
    for name in ("questions.txt", "probes.csv"):
        (folder / name).write_bytes((world / name).read_bytes())
    (folder / "study.toml").write_text(f"model = {str(world / 'model')!r}{settings}")
    return folder / "study.toml"


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_suggested_command_costs_what_it_says_and_narrows_the_intervals(study_file, tmp_path):
    output = invoke("run", study_file, "--out", tmp_path / "my run", "--draws", 8)
    run = mp.Run.open(tmp_path / "my run")
    width, tokens = get_widest_claim(run.tables["claims"]).half_width, run.manifest["tokens"]
    priced = int(re.search(r"about ([\d,]+) more tokens", output)[1].replace(",", ""))
    invoke(*shlex.split(re.search(r"(?m)^  mechprobe (.*)", output)[1]))
    assert (
        run.study.sizes.draws == 32 and 0.5 < (run.manifest["tokens"] - tokens) / priced <= 1
    )  # its draws share probes
    assert get_widest_claim(run.tables["claims"]).half_width < 0.75 * width


def test_within_adds_draws_until_the_width_is_reached_and_then_rests(study_file, tmp_path):
    run = mp.run_study(study := mp.Study.load(study_file, sizes={"draws": 6}), tmp_path, progress=False)
    within = get_widest_claim(run.tables["claims"]).half_width * 0.6
    mp.run_study(study, tmp_path, within=within, progress=False)
    assert run.study.sizes.draws > 6 and get_widest_claim(run.tables["claims"]).half_width <= within
    stored = set(tmp_path.glob("tasks/*"))
    mp.run_study(study, tmp_path, within=within, progress=False)
    assert set(tmp_path.glob("tasks/*")) == stored


def test_a_width_that_draws_do_not_narrow_is_given_up_with_the_reason():
    row = {"trait": "t", "claim_id": "behaviour_effect", "ci_low": 0}
    history = [pd.DataFrame([row | {"draws": draws, "half_width": 0.02}]) for draws in (8, 32)]
    assert choose_draw_count(history[:1], 8, 0.001, 1000)[0] == 32
    draws, reason = choose_draw_count(history, 32, 0.001, 1000)
    assert draws is None and "add test questions" in reason


def test_no_width_is_sought_without_a_gap_between_the_personas(folder, tmp_path, capsys):
    same = [
        {"question": q.question, "persona": p, "rollout": "Hm."}
        for q in mp.Study.load().questions
        for p in tiny.PERSONAS
    ]
    run = mp.run_study(tiny.study(folder, rollouts=same), tmp_path, within=0.01)
    assert "no clear gap" in capsys.readouterr().err and run.study.sizes.draws == 2


def test_minutes_choose_the_sizes_once(study_file, tmp_path, monkeypatch):
    def run_for(minutes, token_seconds, name):
        monkeypatch.setattr(Speed, "measure", lambda *_, **__: Speed("cpu", token_seconds, 48 * token_seconds))
        return mp.run_study(mp.Study.load(study_file), tmp_path / name, minutes=minutes, progress=False)

    short, long = run_for(2, 0.01, "short"), run_for(4, 0.01, "long")
    assert short.study.sizes.draws < long.study.sizes.draws and long.study.sizes.rollout_tokens == 2
    assert 0.5 < long.manifest["tokens"] * 0.01 / 240 <= 1
    assert run_for(2, 0.0001, "short").study.sizes == short.study.sizes
    tokens = long.manifest["tokens"]
    assert 0.4 < (run_for(3, 0.01, "long").manifest["tokens"] - tokens) * 0.01 / 180 <= 1
    with pytest.raises(mp.MechprobeError, match=r"needs about \d+ minutes"):
        run_for(1, 1.0, "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("options", [{"within": 5}, {"within": 0}, {"minutes": -1}, {"minutes": float("nan")}])
def test_senseless_targets_are_refused(folder, tmp_path, options):
    with pytest.raises(mp.MechprobeError, match="within is a share"):
        mp.run_study(tiny.study(folder), tmp_path, **options)


def test_the_presets_stay_within_their_budgets():
    quick, paper = mp.Study.load(), mp.Study.load(preset="paper")
    assert (quick.model, quick.sources, quick.elicitations) == ("HuggingFaceTB/SmolLM3-3B", ("medical",), ("prompted",))
    smoke = mp.Study.load(preset="smoke")
    assert "SmolLM2" in smoke.model
    assert mp.Study.load(sizes={"n": [10]}).sizes.probes == 40
    for study, budget in ((smoke, 15_000), (quick, 60_000), (paper, 30_000_000)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(study.model)
        assert estimate_cost(study, Renderer(Template(tokenizer, {}, may_think=False))).total <= budget
