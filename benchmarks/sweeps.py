"""Everyday sweeps on GPT-2 against the same work in TransformerLens, on a small and a large input.

python benchmarks/sweeps.py [ablation paths lens decompose per_token edit] [--repeats 3]
"""

from functools import partial

import torch
from timing import close, race, run_cases
from transformer_lens.model_bridge import TransformerBridge

import mechprobe as mp

MODEL, BRIDGE = mp.load("openai-community/gpt2"), TransformerBridge.boot_transformers("openai-community/gpt2")
NAMES = [" Anna", " Peter", " Mark", " Susan", " Kate", " David", " Paul", " Laura"]
PLACES = ["farm", "lake", "shop", "park", "barn", "hill", "mill", "port"]
LAYERS, HEADS = range(12), range(12)
Z = [f"blocks.{layer}.attn.hook_z" for layer in LAYERS]
RESID = [f"blocks.{layer}.hook_resid_post" for layer in LAYERS]
VECTOR = mp.Direction(torch.randn(12, 768, generator=torch.Generator().manual_seed(0)))


class Work:
    """Sentences of one length in which a name must be repeated, and the same with the other name as the giver."""

    def __init__(self, count):
        pairs = [(NAMES[i % 8], NAMES[(i + 1 + i // 64) % 8], PLACES[(i + i // 8) % 8]) for i in range(count)]
        self.clean, self.corrupted = (
            [f"Once{a} and{b} came to the {place},{(a, b)[giver]} threw a stick to" for a, b, place in pairs]
            for giver in (1, 0)
        )
        self.odds = mp.LogOdds([a for a, _, _ in pairs], [b for _, b, _ in pairs])
        self.answers = torch.tensor([[BRIDGE.to_single_token(name) for name in pair[:2]] for pair in pairs])
        self.tokens, self.other_tokens = BRIDGE.to_tokens(self.clean), BRIDGE.to_tokens(self.corrupted)

    def difference(self, hooks):
        logits = BRIDGE.run_with_hooks(self.tokens, fwd_hooks=hooks)
        return -logits[:, -1].gather(1, self.answers).diff()[:, 0]

    def cache(self, names, tokens=None):
        tokens = self.tokens if tokens is None else tokens
        return BRIDGE.run_with_cache(tokens, names_filter=names, stop_at_layer=len(LAYERS))[1]


def setting(head, values):
    def hook(x, hook):
        x[:, :, head] = values
        return x

    return hook


def grid(cell, heads):
    """[prompt, layer, head]"""
    return [torch.stack([torch.stack([cell(layer, head) for head in heads], -1) for layer in LAYERS], 1)]


def ablation(work, title):
    """Every head costs TransformerLens the same, so it is timed on one in each layer."""
    theirs = partial(grid, lambda layer, head: work.difference([(Z[layer], setting(head, 0))]), HEADS[:1])
    ours = lambda: [mp.ablate(MODEL, work.clean, {"x": work.odds})["x"]]  # noqa: E731
    race(f"Ablating each head, {title}", ours, {"hooks": theirs}, agree=close, scale=12)


def paths(work, title):
    own, other, query = work.cache(Z), work.cache(Z, work.other_tokens), "blocks.9.attn.hook_q"

    def held(layer, head):
        hooks = [(name, setting(slice(None), own[name])) for name in Z]
        return [*hooks, (Z[layer], setting(head, other[Z[layer]][:, :, head]))]

    def to_query(layer, head):
        if layer >= 9:
            return unpatched
        with BRIDGE.hooks(held(layer, head)):
            arrived = BRIDGE.run_with_cache(work.tokens, names_filter=query, stop_at_layer=10)[1][query]
        return work.difference([(query, setting(9, arrived[:, :, 9]))])

    unpatched = work.difference([])
    for name, to, cell in (
        ("the output", "resid_final", lambda layer, head: work.difference(held(layer, head))),
        ("a query", {"q": [(9, 9)]}, to_query),
    ):
        ours = partial(mp.patch_path, MODEL, work.corrupted, work.clean, {"x": work.odds}, to=to)
        rivals = {"hooks": partial(grid, cell, HEADS[:1])}
        race(f"Paths to {name}, {title}", ours, rivals, agree=lambda a, b: close([a["x"]], b), scale=12)


def lens(work, title):
    def theirs():
        cache = work.cache(RESID)
        states = torch.stack([cache[name][:, -1] for name in RESID], 1)
        return [BRIDGE.unembed(BRIDGE.ln_final(states)).log_softmax(-1)[..., work.answers[0]]]

    ours = lambda: MODEL.read(work.clean, {"x": mp.LogitLens(work.answers[0].tolist())}).values()  # noqa: E731
    race(f"Logit lens, {title}", ours, {"`run_with_cache`": theirs}, agree=close)


def decompose(work, title):
    def theirs():
        cache = work.cache(lambda name: name.endswith(("hook_z", "hook_mlp_out", "0.hook_resid_pre")))
        heads = cache.stack_head_results(layer=len(LAYERS), pos_slice=-1)
        return [(heads @ VECTOR.units[-1]).T]

    def ours():
        found = mp.decompose(MODEL, work.clean, VECTOR)
        return [found.values[:, (found.parts.part == "head").tolist()]]

    race(f"`decompose`, {title}", ours, {"`run_with_cache`, `stack_head_results`": theirs}, agree=close)


def per_token(work, title):
    def theirs():
        cache = work.cache(RESID)
        return [torch.stack([cache[name] @ unit for name, unit in zip(RESID, VECTOR.units, strict=True)], -1)]

    readouts = {"x": mp.PerToken(mp.Projection(VECTOR, raw=True, at="all"))}
    race(
        f"`PerToken`, {title}",
        lambda: MODEL.read(work.clean, readouts).values(),
        {"`run_with_cache`": theirs},
        agree=close,
    )


def edit(work, title):
    def read():
        return MODEL.read(work.clean, {"x": work.odds}).values()

    def edited():
        with MODEL.edit(lambda x, layer: x * 1, site="head", layers=9, at="last"):
            return read()

    race(f"`model.edit`, {title}", edited, {"an unedited read": read}, agree=close)


if __name__ == "__main__":
    sizes = {
        ablation: (4, 24),
        paths: (4, 24),
        lens: (8, 256),
        decompose: (8, 256),
        per_token: (8, 256),
        edit: (8, 256),
    }
    run_cases(__doc__, sizes, Work)
