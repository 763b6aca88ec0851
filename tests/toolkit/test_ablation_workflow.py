"""Ablating directions everywhere, choosing one under a KL limit, and exporting the weights."""

import pytest
import tiny
import torch
from hook_reference import HookReference
from tiny import tokens

import mechprobe as mp

PROMPT, PROMPTS = tokens(9), [tokens(6 + seed, seed) for seed in range(4)]
LOGITS = {"logits": mp.Activations(site="logits")}


def create_direction(seed):
    return mp.Direction(torch.randn(3, 32, generator=torch.Generator().manual_seed(seed)))


def compute_ablated_log_probs(reference, prompt, vectors, first_row):
    projector = torch.linalg.pinv(vectors) @ vectors

    def ablate_rows(rows):
        return torch.cat([rows[:first_row], rows[first_row:] - rows[first_row:] @ projector])

    sites = [("resid_pre", 0), *((site, layer) for layer in range(3) for site in ("attn_out", "mlp_out"))]
    return reference.compute_log_probs(prompt, [(*site, ablate_rows) for site in sites])[-1]


@pytest.mark.parametrize(("at", "first_row"), [("all", 1), (["all", 0], 0)])
def test_a_subspace_is_ablated_at_every_site(models, at, first_row):
    model, reference = models
    first, second = (create_direction(seed).select_layer(1) for seed in (0, 1))
    with model.steer([first, second, 2 * first - second / 3], layers="all", mode="ablate", site="all", at=at):
        actual = model.read(PROMPT, LOGITS)["logits"][0].log_softmax(0)
    expected = compute_ablated_log_probs(
        reference, PROMPT, torch.stack([first.vectors[0], second.vectors[0]]), first_row
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


def test_arithmetic_on_directions(model, direction, tmp_path):
    other = create_direction(0)
    combined = 2 * direction - other / 4
    torch.testing.assert_close(combined.vectors, 2 * direction.vectors - other.vectors / 4)
    combined.save(tmp_path / "sum.safetensors")
    readouts = {"x": mp.Projection(mp.Direction.load(tmp_path / "sum.safetensors")), "states": mp.Activations()}
    out = model.read(PROMPT, readouts)
    torch.testing.assert_close(out["x"], (out["states"] * combined.units).sum(-1))
    stranger = other.transfer(mp.load(tiny.build(tmp_path / "other", seed=1)))
    with pytest.raises(mp.MechprobeError, match="other weights"):
        direction + stranger


def test_the_sweep_picks_the_best_layer_within_the_kl_limit(model, reference):
    reference, direction, neutral = HookReference(reference), create_direction(0), [tokens(7, 9), tokens(5, 8)]
    examples = PROMPTS, mp.TokenSetLogProb([7, 8])
    with torch.no_grad():
        effects, divergences = torch.zeros(2, 3)
        for layer, vector in enumerate(direction.vectors[:, None]):
            for prompt in PROMPTS + neutral:
                before, after = (
                    reference.compute_log_probs(prompt)[-1],
                    compute_ablated_log_probs(reference, prompt, vector, 1),
                )
                effects[layer] += (prompt in PROMPTS) * (after[7:9].logsumexp(0) - before[7:9].logsumexp(0)) / 4
                divergences[layer] += (prompt in neutral) * (before.exp() * (before - after)).sum() / 2
    for limit in divergences.tolist():
        options = {"mode": "ablate", "max_kl": limit * 1.01, "kl_prompts": neutral}
        sweep = mp.steering_sweep(model, direction, fit=examples, test=examples, **options)
        assert sweep.layer == effects.where(divergences <= limit * 1.01, torch.inf).argmin()
    table = sweep.summary().query("split == 'fit'")
    assert [*table.effect, *table.kl] == pytest.approx([*effects.tolist(), *divergences.tolist()], abs=1e-4)
    assert "KL divergence" in repr(sweep) and len(sweep.heatmap().data) == 2
    assert not sweep.summary(groups=([0, 0, 1, 1], None)).equals(sweep.summary())
    with pytest.raises(mp.MechprobeError, match="smallest KL divergence"):
        mp.steering_sweep(model, direction, fit=examples, test=examples, mode="ablate", max_kl=1e-9)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": False, "dtype": torch.bfloat16}),
        ("gpt2", {"num_key_value_heads": "unset"}),
        ("granite", {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "tie_word_embeddings": True}),
        ("phi3", {}),
    ],
)
def test_exported_weights_agree_with_the_hooks(tmp_path, kind, settings):
    model = mp.load(tiny.build(tmp_path / "model", kind, **settings), weights="half" if "dtype" in settings else "auto")
    directions, before = [create_direction(0), create_direction(1)], model.read(PROMPT, LOGITS)["logits"]
    path = mp.export_ablated_model(model, directions, layer=1, output_directory=tmp_path / "out")
    exported = HookReference(tiny.oracle(path))
    with model.steer(
        [own.select_layer(1) for own in directions], layers="all", mode="ablate", site="all", at=["all", 0]
    ):
        expected = model.read(PROMPT, LOGITS)["logits"][0].log_softmax(0)
    torch.testing.assert_close(exported.compute_log_probs(PROMPT)[-1], expected, atol=1e-3, rtol=0)
    assert (exported.read_site(PROMPT, "resid_post", 2) @ directions[0].unit(1)).abs().max() < 1e-3
    assert torch.equal(model.read(PROMPT, LOGITS)["logits"], before) and mp.load(path).tokenizer.chat_template
    with pytest.raises(mp.MechprobeError, match="is not empty"):
        mp.export_ablated_model(model, directions, layer=1, output_directory=path)


@pytest.mark.parametrize(("kind", "settings"), [("gemma2", {"head_dim": 16}), ("mixtral", {"num_local_experts": 2})])
def test_weights_that_cannot_be_orthogonalised_are_not_written(tmp_path, kind, settings):
    model = mp.load(tiny.build(tmp_path / "model", kind, **settings))
    with pytest.raises(mp.MechprobeError, match=r"Use model\.steer"):
        mp.export_ablated_model(model, create_direction(0), layer=1, output_directory=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_bad_arguments_are_refused(model, direction):
    for options, message in (
        ({"site": "all"}, "go with mode='ablate'"),
        ({"site": "head"}, "residual stream"),
        ({"site": "mlp_out", "mode": "cap"}, "own site"),
        ({"strength": [1, float("nan")]}, "finite number"),
        ({"strength": [1, 2]}, "1 prompts and 2 strengths"),
    ):
        with pytest.raises(mp.MechprobeError, match=message), model.steer(direction, layers=1, **options):
            model.read(PROMPT, LOGITS)
    with pytest.raises(mp.MechprobeError, match="layer must be an index"):
        direction.select_layer(3)
