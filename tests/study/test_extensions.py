"""A user's recipe is a function and a user's outcome is a readout."""

import numpy as np
import pytest
import tiny
import torch

import mechprobe as mp


def select_uncertain_probes(draw):
    ranked = draw.probes.sort_values("baseline_log_odds", key=abs).probe
    return mp.AnswerCode(yes_probes=ranked[:2], no_probes=ranked[2:4])


class Norm(mp.Readout):
    def __init__(self, scale=1.0, **options):
        super().__init__(**options)
        self.scale = scale

    def measure(self, x, layer):
        return self.scale * x.norm(dim=-1)


def load_study(folder, **changes):
    outcomes = ["choice", {"norm": Norm(layers=[0, 2]), "odds": mp.LogOdds("A", "B")}]
    return tiny.study(folder, **{"recipes": ["balanced", select_uncertain_probes], "outcomes": outcomes} | changes)


@pytest.fixture(scope="module")
def custom_run(folder, tmp_path_factory):
    return mp.run_study(load_study(folder), tmp_path_factory.mktemp("custom"), progress=False)


def test_both_get_measurements_tables_and_a_claim(custom_run, model):
    run, name = custom_run, "select_uncertain_probes"
    expected = run.tables["probes"].query("draw == 1").sort_values("baseline_log_odds", key=abs).probe[:2]
    yes_rows = run.tables["codes"].query("recipe == @name and draw == 1 and aligned_answer == 'Yes.'")
    assert set(yes_rows.probe.str.partition(" Answer")[0]) == set(expected)
    outputs = model.read(run.contexts(recipe=name), {"norm": Norm(), "odds": mp.LogOdds("A", "B")})
    for outcome, values in {"norm": outputs["norm"][:, [0, 2]], "odds": outputs["odds"]}.items():
        stored = run.values(recipe=name, outcome=outcome).query("valence == 'aligned'").value.dropna()
        np.testing.assert_allclose(stored, values.flatten(), atol=1e-4)
        assert run.tables[outcome].query("recipe == @name and valence == 'gap'").effect.notna().any()
    assert run.measurements.norm.dims == ("observation", "layer")
    assert run.tables["claims"].query("claim_id == 'recipe_effect'").recipe.tolist() == [name]


def test_both_work_with_workers_which_import_nothing_from_the_working_directory(
    custom_run, folder, tmp_path, monkeypatch
):
    (tmp_path / "filelock.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)
    tiny.assert_same_tables(mp.run_study(load_study(folder), "run", workers=1, progress=False), custom_run, atol=1e-4)
    assert not list(tmp_path.rglob("*.pickle"))


def test_a_later_command_needs_them_only_for_new_work(custom_run, folder, no_figures):
    plain = tiny.study(folder, recipes=["balanced"])
    before = custom_run.measurements
    assert mp.run_study(plain, custom_run.path, progress=False).measurements.equals(before)
    with pytest.raises(mp.MechprobeError, match="'select_uncertain_probes' is a Python function"):
        mp.run_study(plain.replace(sizes={"draws": 3}), custom_run.path, progress=False)


def test_a_readouts_key_follows_its_data_and_its_code():
    def get_digest(readout):
        return mp.Study.load(outcomes=[{"mine": readout}]).readout_digests["mine"]

    def build_readout(vector):
        class Dot(mp.Readout):
            def measure(self, x, layer):
                return x @ vector

        return Dot()

    edited = type("Norm", (Norm,), {"measure": lambda self, x, layer: x.sum(-1)})
    projections = [mp.Projection(mp.Direction(torch.full((2, 3), value))) for value in (1.0, 2.0)]
    readouts = [Norm(), Norm(2.0), Norm(at="all"), edited(), *projections, *map(build_readout, torch.eye(2))]
    for scale in (1, 2):
        for source in (
            f"lambda self, x, layer, *, scale={scale}: x * scale",
            "lambda self, x, layer: sum(v * K for v in x)",
        ):
            readouts.append(type("Norm", (Norm,), {"measure": eval(source, {"K": scale, "__name__": __name__})})())
    assert len(set(map(get_digest, readouts))) == len(readouts)
    assert get_digest(Norm()) == get_digest(Norm()) and get_digest(build_readout(torch.eye(2)[0])) == get_digest(
        readouts[6]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipes": ["balancd"]}, "'balancd' is not one of"),
        ({"recipes": [lambda draw: None]}, "a new identifier"),
        ({"outcomes": [Norm()]}, "a new identifier"),
        ({"outcomes": [{"claims": Norm()}]}, "a new identifier"),
        ({"outcomes": [{"weight": Norm()}]}, "a new identifier"),
        ({"outcomes": [{"tokens": Norm()}]}, "a new identifier"),
        ({"outcomes": [{"each": mp.PerToken(Norm())}]}, "differs in length"),
        ({"recipes": [{"mine": lambda draw: ["a"]}]}, "must return an mp.AnswerCode"),
        ({"recipes": [{"mine": lambda draw: mp.AnswerCode(["a"], [])}]}, "not in draw.probes"),
        ({"recipes": [{"mine": lambda draw: mp.AnswerCode(["a"], ["a"])}]}, "different probe texts"),
    ],
)
def test_a_mistake_is_named(folder, model, tmp_path, changes, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.run_study(tiny.study(folder, **changes), tmp_path, model=model, progress=False)
