"""Single calls against plain transformers in float32: one prompt, gradients, and a mixture of experts.

python benchmarks/calls.py [CASE...] [--repeats 3] [--model NAME] [--weights half]
"""

from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import peers
import torch
import transformers
from timing import OPTIONS, close, create_parser, race, select_size

import mechprobe as mp

TOKENS = [70, 80]
RNG = np.random.default_rng(28)


@cache
def load_models():
    model = mp.load(OPTIONS.model, weights=OPTIONS.weights)
    reference = transformers.AutoModelForCausalLM.from_pretrained(OPTIONS.model, dtype=torch.float32)
    direction = mp.Direction(torch.tensor(RNG.normal(size=(model.n_layers, model.d_model))))
    return model, reference.to(model.engine.device), direction


def sample_prompts(model, prompt_count, length):
    return RNG.integers(100, model.hooked.cfg.d_vocab, (prompt_count, length)).tolist()


def time_reads(length):
    model, reference, direction = load_models()
    (prompt,) = sample_prompts(model, 1, length)
    readouts = {"states": mp.Activations(), "scores": mp.LogProb([[[token] for token in TOKENS]])}

    def read_reference():
        states, log_probs = peers.read_with_transformers(reference, prompt)
        return states, log_probs[:, TOKENS]

    def decompose():
        result = mp.decompose(model, [prompt], direction)
        return [result.values[:, (result.parts.part == "head").tolist()]]

    title, unit = f"one prompt of {length} tokens", direction.units[-1].to(model.engine.device)
    race(f"`read`, {title}", lambda: model.read([prompt], readouts).values(), {"hooks": read_reference}, agree=close)
    rivals = {"hooks": lambda: [peers.decompose_with_transformers(reference, prompt, unit)]}
    race(f"`decompose`, {title}", decompose, rivals, agree=close)


def time_short_prompts():
    for length in select_size([9, 40], [5]):
        time_reads(length)


def time_generation(request="Tell me a long story about a lighthouse.", token_count=32):
    model, reference, direction = load_models()
    prompts = [model.tokens([{"role": "user", "content": request}])]
    token_count, layer = select_size(token_count, 3), model.n_layers // 2

    def require_same_ids(samples, expected):
        assert samples.ids[0][0] == expected[0][: len(samples.ids[0][0])] and not samples.finished[0][0]

    generate = partial(model.generate, prompts, max_tokens=token_count, temperature=0)
    rivals = {"`generate`": partial(peers.sample_with_transformers, reference, prompts, token_count, do_sample=False)}
    model.generate(prompts, max_tokens=2)  # compiles, if this model needs it
    race(f"`generate`, {token_count} tokens for one prompt", generate, rivals, agree=require_same_ids)
    vector = (0.05 * direction.vectors[layer]).to(model.engine.device)
    with ExitStack() as edits:
        edits.enter_context(model.steer(direction, layers=layer, strength=0.05, at=["all", 0]))
        edits.enter_context(reference.model.layers[layer].register_forward_hook(lambda _, args, x: x + vector))
        model.generate(prompts, max_tokens=2)  # runs the self-test of the steered site
        race("The same, steered", generate, rivals, agree=require_same_ids)


def time_gradients(shapes=((1, 20), (12, 50))):
    """Targets share their first half, as chats share a system prompt. A source differs from there on by one token."""
    model, reference, _ = load_models()
    for prompt_count, length in select_size(shapes, [(2, 6)]):
        (prefix,), title = sample_prompts(model, 1, length // 2), f"{prompt_count} × {length} tokens"
        targets = [prefix + suffix for suffix in sample_prompts(model, prompt_count, length // 2)]
        sources = [[*prefix, 99, *target[len(prefix) + 1 :]] for target in targets]
        odds = mp.LogOdds(*([[token]] * prompt_count for token in TOKENS))
        gradients = partial(mp.compute_gradients, model, targets, odds)
        rivals = {"autograd": partial(peers.compute_gradients_with_autograd, reference, targets, TOKENS)}
        race(f"`compute_gradients`, {title}", gradients, rivals, agree=lambda a, b: close([a], [b]))
        attribute = partial(mp.attribute, model, sources, targets, odds, site="head", by="layer", top=0)
        rivals = {"autograd": partial(peers.attribute_with_autograd, reference, sources, targets, TOKENS)}
        race(f"`attribute` by head, {title}", attribute, rivals, agree=lambda a, b: close([a.estimate], [b]))


def time_experts(d_model=1024, expert_count=32, active_count=4, length=40):
    """Random weights, with `active_count` experts for each token."""
    d_model = select_size(d_model, 32)
    sizes = {"hidden_size": d_model, "intermediate_size": d_model // 2, "num_hidden_layers": select_size(4, 2)}
    experts = {"num_local_experts": expert_count, "num_experts_per_tok": active_count}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**sizes, **experts, num_attention_heads=8, vocab_size=8000)
    half = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model, reference = mp.load(half), transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    reference.load_state_dict(half.state_dict())
    byte_counts = [
        sum(weight.nbytes for weight in own.parameters()) for own in (model.hooked.original_model, reference)
    ]
    title = f"Mixture of experts in {byte_counts[0] / byte_counts[1]:.0%} of the memory"
    prompts = sample_prompts(model, select_size(16, 2), length)
    for own in (prompts[:1], prompts):
        rivals = {"one batch": lambda own=own: [peers.states_in_sorted_batches(reference, own)]}
        read = lambda own=own: model.read(own, {"x": mp.Activations()}).values()  # noqa: E731
        race(f"{title}, {len(own)} × {length} tokens", read, rivals, agree=close)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (time_short_prompts, time_generation, time_gradients, time_experts)}
    parser = create_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="auto")
    parser.parse_args(namespace=OPTIONS)
    transformers.logging.disable_progress_bar()
    with mp.quiet():
        for name in OPTIONS.cases:
            cases[name]()
