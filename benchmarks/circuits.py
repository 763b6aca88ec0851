"""Attention, gradients, joint patches and the ablation workflow on GPT-2, against the same work in TransformerLens.

python benchmarks/circuits.py [CASE...] [--repeats 3]
"""

from functools import partial

import torch
from sweeps import BRIDGE, HEADS, LAYERS, MODEL, RESID, VECTOR, Work, Z, grid, setting
from timing import close, race, run_cases

import mechprobe as mp

PATTERNS, VALUES, NEURONS, MLPS = (
    [f"blocks.{layer}.{name}" for layer in LAYERS]
    for name in ("attn.hook_pattern", "attn.hook_v", "mlp.hook_post", "hook_mlp_out")
)
S_INHIBITION = [(7, 3), (7, 9), (8, 6), (8, 10)]


def time_attention(work, title):
    def compute_theirs():
        cache = work.cache(PATTERNS)
        return [torch.stack([cache[name][:, :, -1, [2, 4]] for name in PATTERNS], 1)]

    ours = partial(MODEL.read, work.clean, {"x": mp.AttentionWeights([2, 4])})
    race(f"`AttentionWeights`, {title}", lambda: ours().values(), {"`run_with_cache`": compute_theirs}, agree=close)


def time_source_spans(work, title):
    def compute_theirs():
        cache, axes = work.cache(PATTERNS + VALUES), BRIDGE.W_O @ VECTOR.units[-1]
        parts = [
            torch.einsum("phk,pkhd,hd->phk", cache[pattern][:, :, -1], cache[values], own)[..., [2, 4]]
            for pattern, values, own in zip(PATTERNS, VALUES, axes, strict=True)
        ]
        return [torch.stack(parts, 1).flatten(1)]

    def compute_ours():
        found = mp.decompose(MODEL, work.clean, VECTOR, source_spans=[2, 4])
        return [found.values[:, found.parts.source_span.isin([2, 4]).tolist()]]

    race(f"`decompose` by source span, {title}", compute_ours, {"`run_with_cache`": compute_theirs}, agree=close)


def time_joint_patch(work, title):
    def compute_theirs():
        source = work.cache([Z[7], Z[8]], work.other_tokens)
        hooks = [(Z[layer], setting(head, source[Z[layer]][:, :, head])) for layer, head in S_INHIBITION]
        return [work.difference(hooks) - work.difference([])]

    ours = partial(mp.patch, MODEL, work.corrupted, work.clean, {"x": work.odds}, site="head", by="layer", joint=True)
    rivals = {"hooks": compute_theirs}
    race(f"Joint patch, {title}", lambda: [ours(heads=S_INHIBITION).effects("x").float()], rivals, agree=close)


def time_patterns(work, title):
    source = work.cache(PATTERNS, work.other_tokens)

    def patch_cell(layer, head):
        def copy_pattern(x, hook):
            x[:, head] = source[PATTERNS[layer]][:, head]
            return x

        return work.difference([(PATTERNS[layer], copy_pattern)])

    ours = partial(mp.patch, MODEL, work.corrupted, work.clean, {"x": work.odds}, site="pattern", by="layer")
    rivals = {"hooks": partial(grid, patch_cell, HEADS[:1])}
    race(f"Patching each pattern, {title}", lambda: [ours()["x"]], rivals, agree=close, scale=12)


def time_mlp_paths(work, title):
    own, other, unpatched = work.cache(Z), work.cache(Z, work.other_tokens), work.difference([])

    def patch_cell(layer, head):
        if layer > 8:
            return unpatched
        hooks = [(name, setting(slice(None), own[name])) for name in Z]
        with BRIDGE.hooks([*hooks, (Z[layer], setting(head, other[Z[layer]][:, :, head]))]):
            arrived = BRIDGE.run_with_cache(work.tokens, names_filter=MLPS[8], stop_at_layer=9)[1][MLPS[8]]
        return work.difference([(MLPS[8], lambda x, hook: arrived)])

    ours = partial(mp.patch_path, MODEL, work.corrupted, work.clean, {"x": work.odds}, to={"mlp": [8]})
    rivals = {"hooks": partial(grid, patch_cell, HEADS[:1])}
    race(f"Paths to an MLP, {title}", lambda: [ours()["x"]], rivals, agree=close, scale=12)


def compute_activation_gradients(work, names):
    """Return the activations, and the gradients by them alone."""
    activations = []
    with torch.enable_grad():
        metric = work.difference([(name, lambda x, hook: activations.append(x)) for name in names])
        return activations, torch.autograd.grad(metric.sum(), activations)


def time_gradients(work, title):
    def compute_theirs():
        return [torch.stack([gradient[:, -1] for gradient in compute_activation_gradients(work, RESID)[1]], 1)]

    ours = partial(mp.compute_gradients, MODEL, work.clean, work.odds)
    race(f"`compute_gradients`, {title}", lambda: [ours()], {"autograd": compute_theirs}, agree=close)


def time_neurons(work, title):
    def compute_theirs():
        source = work.cache(NEURONS, work.other_tokens)
        triples = zip(NEURONS, *compute_activation_gradients(work, NEURONS), strict=True)
        return [torch.stack([((source[name] - x) * gradient).sum(1) for name, x, gradient in triples], 1)]

    ours = partial(mp.attribute, MODEL, work.corrupted, work.clean, work.odds, site="neuron", by="layer", top=0)
    race(f"Neuron attribution, {title}", lambda: [ours().estimate], {"autograd": compute_theirs}, agree=close)


def time_selection(work, title):
    """mechprobe also reads the chosen one on a test prompt."""
    writers = ["blocks.0.hook_resid_pre", *(f"blocks.{layer}.hook_attn_out" for layer in LAYERS), *MLPS]
    tokens, layers = work.answers[0].tolist(), [3, 5, 7, 9]

    def read_log_probs(unit):
        hooks = [] if unit is None else [(name, lambda x, hook: x - (x @ unit)[..., None] * unit) for name in writers]
        return [
            BRIDGE.run_with_hooks(own, fwd_hooks=hooks)[:, -1].log_softmax(-1)
            for own in (work.tokens, work.other_tokens)
        ]

    def compute_theirs():
        (before, neutral), rows = read_log_probs(None), []
        for after, edited in map(read_log_probs, VECTOR.units[layers]):
            effect = (after[:, tokens].logsumexp(-1) - before[:, tokens].logsumexp(-1)).mean()
            rows.append([effect, (neutral.exp() * (neutral - edited)).sum(-1).mean()])
        return [torch.tensor(rows)]

    def compute_ours():
        readout = mp.TokenSetLogProb(tokens)
        examples = {"fit": (work.clean, readout), "test": (work.clean[:1], readout), "kl_prompts": work.corrupted}
        sweep = mp.steering_sweep(MODEL, VECTOR, **examples, mode="ablate", layers=layers, controls=1, at=["all", 0])
        return [torch.tensor(sweep.summary().query("split == 'fit'")[["effect", "kl"]].to_numpy()).float()]

    race(f"Selecting among 4 ablations, {title}", compute_ours, {"hooks": compute_theirs}, agree=close)


def time_generation(work, title):
    def compute_theirs():
        tokens = BRIDGE.generate(work.tokens, max_new_tokens=16, do_sample=False, stop_at_eos=False, verbose=False)
        cache = work.cache(RESID, tokens)
        return [torch.stack([cache[name][:, -16:] @ unit for name, unit in zip(RESID, VECTOR.units, strict=True)], -1)]

    readouts = {"x": mp.PerToken(mp.Projection(VECTOR, at="response"))}
    ours = partial(MODEL.generate, work.clean, max_tokens=16, temperature=0, readouts=readouts)
    rivals = {"`generate`, `run_with_cache`": compute_theirs}
    race(f"`generate` with a readout, {title}", lambda: ours().results.values(), rivals, agree=close)


if __name__ == "__main__":
    sweep_sizes, read_sizes = (2, 12), (8, 128)
    sizes = dict.fromkeys([time_patterns, time_mlp_paths], sweep_sizes)
    sizes |= dict.fromkeys([time_attention, time_source_spans, time_joint_patch, time_gradients], read_sizes)
    run_cases(__doc__, sizes | dict.fromkeys([time_neurons, time_selection, time_generation], (8, 64)), Work)
