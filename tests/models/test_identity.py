"""Directions, runs and explanations all know their model by every weight and every tokenizer rule."""

import json
import shutil

import pytest
import tiny
import torch
from tiny import tokens

import mechprobe as mp
from mechprobe.models import identity


def swap(first, second):
    first.data, second.data = second.data, first.data


@torch.no_grad()
def nudge(weight):
    weight[3, 5] += 1e-6


EDITS = {
    "every q and v": lambda blocks: [p.weight.data.mul_(1.1) for b in blocks for p in (b.attn.q, b.attn.v)],
    "one value": lambda blocks: nudge(blocks[1].attn.k.weight),
    "one head, behind torch's back": lambda blocks: blocks[1].attn.o.weight.data[:, 8:16].zero_(),
    "a norm": lambda blocks: blocks[1].ln2.weight.data.add_(0.01),
    "two layers swapped": lambda blocks: swap(blocks[0].attn.q.weight, blocks[1].attn.q.weight),
    "k and v swapped": lambda blocks: swap(blocks[1].attn.k.weight, blocks[1].attn.v.weight),
    "rows reordered": lambda blocks: blocks[1].attn.q.weight.data.copy_(blocks[1].attn.q.weight.data.flip(0)),
}


def with_other_merges(folder, target):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    rules = json.loads((target / "tokenizer.json").read_text())
    del rules["model"]["merges"][-50:]
    (target / "tokenizer.json").write_text(json.dumps(rules))
    return target


@pytest.mark.parametrize("edit", EDITS)
def test_a_direction_is_refused_after_any_edit(folder, direction, edit):
    own, readouts = mp.load(folder), {"x": mp.Projection(direction)}
    own.read(tokens(4), readouts)
    EDITS[edit](own.hooked.blocks)
    with pytest.raises(mp.MechprobeError, match="weights are not those"):
        own.read(tokens(4), readouts)


def test_reads_do_not_digest_the_weights_again(model, direction, monkeypatch):
    monkeypatch.setattr(identity, "_digest", None)
    for path in ("auto", "plain"):
        assert model.read(tokens(4), {"x": mp.Projection(direction)}, path=path)["x"].isfinite().all()


def test_storage_and_arithmetic_do_not_count(tmp_path):
    folder = tiny.build(tmp_path, dtype=torch.bfloat16)
    ways = [{"weights": "float32"}, {"weights": "half"}, {"precision": "bfloat16"}]
    assert len({mp.load(folder, **options).identity() for options in ways}) == 1


def test_other_merges_are_another_model(folder, direction, tmp_path):
    own = shutil.copytree(folder, tmp_path / "model")
    run = mp.run_study(tiny.study(own), tmp_path / "run", progress=False)
    other = mp.load(with_other_merges(folder, own))
    for attempt in (
        lambda: mp.run_study(tiny.study(own), run.path, progress=False),
        lambda: run.explain(progress=False),
        lambda: run.explain(model=other, progress=False),
        lambda: other.read(tokens(4), {"x": mp.Projection(direction)}),
    ):
        with pytest.raises(mp.MechprobeError, match="tokenizer"):
            attempt()


def test_explain_refuses_another_template(run, folder):
    other = mp.load(folder)
    other.tokenizer.chat_template += " "
    with pytest.raises(mp.MechprobeError, match="chat template"):
        run.explain(model=other, progress=False)
