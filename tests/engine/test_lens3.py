"""A HookedTransformer from TransformerLens 3.9 against the bridge. `make test` runs this in a second environment."""

from importlib.metadata import version

import pytest
import torch
import transformer_lens

import mechprobe as mp

pytestmark = pytest.mark.skipif(not version("transformer-lens").startswith("3."), reason="needs TransformerLens 3.9")
SOURCE, TARGET = ["Ann gave Bob a red"], ["Ann gave Bob a blue"]


def measure(model, vector):
    readouts = {"odds": mp.LogOdds(" rose", " sky blue"), "projection": mp.Projection(vector, layers=[1, -1])}
    found = {"read": dict(model.read(SOURCE + TARGET, readouts))}
    for site in ("resid_pre", "k"):
        found[site] = dict(mp.patch(model, SOURCE, TARGET, readouts, site=site, by="layer", layers=[1]))
    with model.steer(vector, layers=1, strength=0.5):
        found["steered"] = dict(model.read(TARGET, readouts))
        found["sampled"] = torch.tensor(model.generate(TARGET, max_tokens=3, temperature=0).ids)
    with model.steer(vector, layers=1, mode="cap", strength=-3):
        found["capped"] = model.hooked(TARGET).log_softmax(-1)[0, -1, :9].detach()
    found["resid_mid"] = mp.patch(model, SOURCE, TARGET, readouts, site="resid_mid", by="layer", layers=1)["odds"]
    found["padded"] = vector.project(model.hooked.run_with_cache([*SOURCE, "Ann"])[1])
    assert not torch.allclose(found["steered"]["odds"], found["read"]["odds"][1:], atol=1e-2)
    return found


def test_a_hooked_transformer_gives_the_bridges_numbers():
    old = mp.load(transformer_lens.HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu"))
    new = mp.load("openai-community/gpt2", device="cpu")
    assert old.path() == "cached" and old.tokens(SOURCE[0]) == new.tokens(SOURCE[0])
    vector = mp.contrast(old, SOURCE, TARGET)
    exact = mp.contrast(new, SOURCE, TARGET).vectors
    assert ((vector.vectors - exact).norm(dim=-1) <= 1e-4 * exact.norm(dim=-1)).all()
    torch.testing.assert_close(measure(old, vector), measure(new, vector), atol=1e-4, rtol=2e-5)

    processed = mp.load(transformer_lens.HookedTransformer.from_pretrained("gpt2", device="cpu"))
    with pytest.raises(mp.MechprobeError, match="raw weights"):
        processed.read(SOURCE, {"x": mp.Projection(vector)})


def test_the_benchmark_runs_at_toy_size(run_benchmark):
    assert "Sampling" in run_benchmark("unpacked.py", "--toy")
