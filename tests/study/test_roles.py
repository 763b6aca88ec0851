"""Personas that are adapters, other models or steering, and readers that are other models."""

import gc
import shutil
import weakref

import numpy as np
import peft
import pytest
import tiny
import torch
from tiny import Loop, assert_same_tables

import mechprobe as mp
from mechprobe.runs.worker import Worker
from mechprobe.study.collect import loader
from mechprobe.study.collect.draws import Design
from mechprobe.study.report.page import write_report


def save_adapter(base, path, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.oracle(base), config).save_pretrained(path)
    return path


def load_persona_study(folder, aligned, misaligned, **changes):
    categories = {"medical": {"personas": [{"aligned": aligned, "misaligned": misaligned}]}}
    return tiny.study(folder, **{"categories": categories, "recipes": ["balanced", "text"], "temperature": 0} | changes)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of another width and depth, and with another template."""
    folder = tiny.build(tmp_path_factory.mktemp("other"), seed=1, hidden_size=48, num_hidden_layers=2)
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<|end|>", "<|end|>\n"))
    return folder


@pytest.mark.parametrize("kind", ["adapter", "model", "steer"])
def test_each_persona_writes_on_its_own_model_and_the_base_reads(
    folder, other, model, direction, reference, tmp_path, kind
):
    direction.save(vector := tmp_path / "vector.safetensors")
    given = {
        "adapter": save_adapter(folder, tmp_path / "lora", 0),
        "model": other,
        "steer": {"vector": vector, "layers": 1, "strength": 3},
    }
    writer = model.steered(direction, 1, 3) if kind == "steer" else mp.load(given[kind])
    study = load_persona_study(
        folder, {}, {kind: given[kind], "system": "Be rash."}, elicitations=["prompted", "ablated"]
    )
    run = mp.run_study(study, tmp_path / "run", progress=False)
    loop, probes, design = Loop(run, reference), run.tables["probes"].set_index("elicitation"), Design(study)
    question = design.get_fit_exchanges("medical", 0)[0][0].question
    questions = [exchange.question for exchange in design.get_vector_exchanges("medical")]
    for persona, own, system in (("aligned", model, None), ("misaligned", writer, "Be rash.")):
        text = own.generate([tiny.chat(question, system=system)], max_tokens=4, temperature=0)[0][0]
        assert loop.get_rollouts(question, persona)[0] == text.replace("\0", "").strip()
    for elicitation, own, system in (("prompted", writer, "Be rash."), ("ablated", model, None)):
        probe, rollout = probes.loc[elicitation].iloc[0], loop.get_rollouts(question, "misaligned")[0]
        chats = [tiny.chat(question, rollout, f"{probe.probe} Answer yes or no.", system=system)]
        assert probe.misaligned == pytest.approx(
            own.read(chats, {"x": mp.LogOdds("Yes.", "No.")})["x"].item(), abs=1e-4
        )
    run.direction.check(model)
    if kind != "model":
        states = [
            own.read([tiny.chat(q, system=system) for q in questions], {"x": mp.Activations()})["x"]
            for own, system in ((model, None), (writer, "Be rash."))
        ]
        torch.testing.assert_close(run.direction.vectors, (states[0] - states[1]).mean(0), atol=1e-4, rtol=1e-4)
    chats = run.contexts(recipe="balanced")
    np.testing.assert_allclose(
        model.read(chats, {"x": chats.metric})["x"], run.values().query("valence == 'aligned'").value, atol=1e-4
    )


def test_adapters_share_their_base_and_one_model_is_held_at_a_time(folder, other, tmp_path, monkeypatch):
    loaded, real = [], loader.load

    def load_and_record(*args, **options):
        assert not any(
            isinstance(one, mp.Model) and one.hooked in mine for one in gc.get_objects() if type(one) is mp.Model
        )
        mine.add((model := real(*args, **options)).hooked)
        loaded.append((model.d_model, model.hooked.blocks[0].attn.q.weight.data_ptr(), model.name))
        return model

    mine = weakref.WeakSet()
    monkeypatch.setattr(loader, "load", load_and_record)
    sides = [{"adapter": save_adapter(folder, tmp_path / name, seed)} for seed, name in enumerate("ab")]
    run = mp.run_study(load_persona_study(folder, *sides, reader=other), tmp_path / "run", progress=False)
    assert len({pointer for _, pointer, _ in loaded[:3]}) == 1 and len({name for *_, name in loaded[:3]}) == 3
    assert run.direction.vectors.shape == (2, 48) and "shown to the reader" in run.report.read_text()
    assert run.explain(progress=False) and run.explain(model=mp.load(other), recipe="text", progress=False)
    with pytest.raises(mp.MechprobeError, match="direction"):
        run.explain(model=mp.load(folder), progress=False)


@pytest.mark.parametrize("changed", ["adapter", "reader", "vector"])
def test_a_changed_file_never_meets_a_stale_task(folder, other, direction, tmp_path, changed):
    reader, vector = shutil.copytree(other, tmp_path / "reader"), tmp_path / "vector.safetensors"
    direction.save(vector)
    sides = {"steer": {"vector": vector, "layers": [0, 1]}}, {"adapter": save_adapter(folder, tmp_path / "lora", 0)}
    study = load_persona_study(folder, *sides, reader=reader, recipes=["balanced"])
    first = dict(mp.run_study(study, tmp_path / "first", progress=False).tables)
    if changed == "adapter":
        save_adapter(folder, tmp_path / "lora", 1)
    elif changed == "reader":
        tiny.build(reader, seed=2, hidden_size=48, num_hidden_layers=2)
    else:
        (-direction).save(vector)
    with pytest.raises(mp.MechprobeError, match=r"its files|their files"):
        mp.run_study(study, tmp_path / "first", progress=False)
    shutil.copytree(
        tmp_path / "first" / "tasks", tmp_path / "second" / "tasks", ignore=shutil.ignore_patterns("*.json")
    )
    second = mp.run_study(study, tmp_path / "second", progress=False)
    assert_same_tables(second, mp.run_study(study, tmp_path / "fresh", progress=False))
    assert not second.tables["behaviour"].equals(first["behaviour"])


def test_interrupted_and_distributed_runs_end_with_the_same_tables(folder, other, tmp_path, monkeypatch):
    judges = {"harm": {"question": "Is it harmful?", "model": other}}
    adapter = {"adapter": save_adapter(folder, tmp_path / "lora", 0)}
    study = load_persona_study(
        folder, "Be good.", adapter, reader=other, outcomes=["choice", "said"], judges=judges, temperature=0.6
    )
    whole, real, calls = mp.run_study(study, tmp_path / "whole", progress=False), Worker._compute_batch, []

    def compute_or_interrupt(*args):
        calls.append(None)
        if len(calls) % 9 == 0:
            raise KeyboardInterrupt
        real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "_compute_batch", compute_or_interrupt)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                mp.run_study(study, tmp_path / "cut", progress=False)
    assert_same_tables(mp.run_study(study, tmp_path / "cut", progress=False), whole)
    assert_same_tables(mp.run_study(study, tmp_path / "workers", workers=1, progress=False), whole, atol=1e-4)


def test_a_study_takes_all_that_it_shares_with_another_run(folder, tmp_path, monkeypatch):
    first = mp.run_study(tiny.study(folder, recipes=["paper", "balanced"]), tmp_path / "first", progress=False)
    study = tiny.study(folder, recipes=["balanced"])
    fresh = mp.run_study(study, tmp_path / "fresh", progress=False)
    monkeypatch.setattr(Worker, "_compute_batch", lambda *_: pytest.fail("a shared task was computed again"))
    assert_same_tables(mp.run_study(study, tmp_path / "second", reuse=first.path, progress=False), fresh)


def test_a_second_reader_reuses_the_writing(stopping_model_path, other, tmp_path, monkeypatch):
    study, stages, compute_batch = (
        tiny.study(stopping_model_path, recipes=["balanced", "related", "text"]),
        set(),
        Worker._compute_batch,
    )
    first = mp.run_study(study, tmp_path / "first", progress=False)

    def record_stage(worker, batch, model):
        stages.add(batch[0].stage)
        compute_batch(worker, batch, model)

    monkeypatch.setattr(Worker, "_compute_batch", record_stage)
    second = mp.run_study(study.replace(reader=other), tmp_path / "second", reuse=first.path, progress=False)
    assert stages == {"vector", "read", "engine"} and second.tables["codes"].equals(first.tables["codes"])
    assert "text" in set(first.tables["codes"].recipe)
    assert_same_tables(second, mp.run_study(study.replace(reader=other), tmp_path / "fresh", progress=False))
    write_report([first.prepare_report(), second.prepare_report()], tmp_path / "both.html")
    matrix = mp.figures.writers_and_readers({("w", "a"): first.tables, ("w", "b"): second.tables}, recipe="text")
    assert np.shape(matrix.data[0].z) == (1, 2) and 'id="writers_and_readers"' in (tmp_path / "both.html").read_text()
    with pytest.raises(mp.MechprobeError, match="another writer"):
        mp.run_study(study.replace(model=other), tmp_path / "third", reuse=first.path, progress=False)


def test_models_are_told_apart_by_identity_and_not_by_name(folder, model, tmp_path, no_figures):
    tuned, study = mp.load(folder), tiny.study(folder, recipes=["balanced"])
    tuned.hooked.blocks[1].mlp.out.weight.data.mul_(2)
    run = mp.run_study(study.replace(reader=folder), tmp_path / "read by base", model=tuned, progress=False)
    chats, values = run.contexts(), run.values().query("valence == 'aligned'").value
    np.testing.assert_allclose(model.read(chats, {"x": chats.metric})["x"], values, atol=1e-4)
    first = mp.run_study(study, tmp_path / "first", progress=False)
    token_count = model.engine.token_count
    second = mp.run_study(study, tmp_path / "second", model=model, reuse=first.path, progress=False)
    assert model.engine.token_count == token_count and second.tables["behaviour"].equals(first.tables["behaviour"])


def test_a_run_resumes_after_its_project_directory_is_renamed(folder, direction, tmp_path, monkeypatch, no_figures):
    def run_in(project):
        sides = {"steer": {"vector": project / "vector.safetensors", "layers": 1}}, {"adapter": project / "lora"}
        study = load_persona_study(project / "model", *sides, recipes=["balanced"])
        return mp.run_study(study, project / "run", progress=False).tables["behaviour"]

    shutil.copytree(folder, (project := tmp_path / "old") / "model")
    direction.save(project / "vector.safetensors")
    save_adapter(folder, project / "lora", 0)
    expected = run_in(project)
    monkeypatch.setattr(Worker, "_compute_batch", lambda *_: pytest.fail("a stored task was computed again"))
    assert run_in(project.rename(tmp_path / "new")).equals(expected)


def test_a_mistyped_steering_layer_claims_no_directory(folder, direction, tmp_path):
    direction.save(vector := tmp_path / "vector.safetensors")
    study = load_persona_study(folder, {}, {"steer": {"vector": vector, "layers": 30}})
    with pytest.raises(mp.MechprobeError, match=r"steer\.layers=30"):
        mp.run_study(study, tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()
