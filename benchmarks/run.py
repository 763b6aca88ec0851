"""Times mechprobe and each peer in turn on the same inputs, checks that they agree, and prints medians and ratios.

python benchmarks/run.py [scoring limit unrelated patching sampling] [--repeats 3] [--model NAME]
"""

from functools import cache, partial
from typing import Any

import numpy as np
import peers
import torch
import transformers
from timing import OPTIONS, close, create_parser, race, select_size, timed
from transformer_lens import patching as lens_patching
from transformer_lens.model_bridge import TransformerBridge

import mechprobe as mp
from mechprobe.engine import Kernel, Matmul


@cache
def models(name: str) -> tuple[mp.Model, Any]:
    own = mp.load(name)
    return own, transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map=own.engine.device
    )


def scoring() -> None:
    import nnsight

    model, stock = models(OPTIONS.model)

    def on_our_kernels(*arguments: Any) -> Any:
        with peers.use_kernel(stock, model.engine.config.kernel):
            return peers.score_by_hand(stock, *arguments)

    for shape in select_size([(4, 8), (12, 16)], [(2, 2)]):
        ours, arguments = peers.scoring_work(model, *shape)
        rivals = {
            "hand-written, cached": partial(peers.score_by_hand, stock, *arguments),
            "the same on our kernels": partial(on_our_kernels, *arguments),
        }
        race("Scoring, {} questions × {} answers".format(*shape), ours, rivals, agree=close)
    ours, (context, questions, answers, units) = peers.scoring_work(model, 4, 8)
    few = (context, questions, [own[:1] for own in answers], units)
    rivals = {
        "`run_with_cache`": partial(peers.score_with_lens, TransformerBridge.boot_transformers(OPTIONS.model), *few),
        "nnsight": partial(peers.score_with_nnsight, nnsight.NNsight(stock), *few),
    }
    race("Scoring, 4 questions × 8 answers", ours, rivals, agree=close, scale=8)


def limit() -> None:
    """Against the necessary matrix products alone, attention and unembedding included, at the best rate seen."""
    model = mp.load(OPTIONS.larger)
    ours, (context, questions, answers, _) = peers.scoring_work(model, 4, 8)
    cfg, device = model.hooked.cfg, model.engine.device
    depths = [*range(1, len(context) + 1)]
    for question, own in zip(questions, answers, strict=True):
        start = len(context) + len(question)
        depths += [*range(len(context) + 1, start + 1), *(start + i for answer in own for i in range(1, len(answer)))]
    weights = sum(weight.numel() for weight in model.hooked.blocks.parameters() if weight.ndim == 2)
    scored = len(questions) + sum(len(answer) - 1 for own in answers for answer in own)
    flops = (
        2 * weights * len(depths)
        + 4 * cfg.n_layers * cfg.n_heads * cfg.d_head * sum(depths)
        + 2 * scored * cfg.d_model * cfg.d_vocab
    )
    size = 960 if device.type == "cpu" else 8192
    x, weight = torch.randn(2048, size, device=device), torch.randn(size, size, device=device).T
    routines = [Matmul(Kernel("stock")), Matmul(model.engine.config.kernel)]
    rate = 4096 * size**2 / min(timed(partial(linear, x, weight, None))[0] for linear in routines * 20)
    model.read(context[:5], {"scores": mp.LogProb(at="all"), "states": mp.Activations()})  # runs the self-tests
    seconds = timed(ours)[0]
    against = f"its products at {rate / 1e9:.0f} GFLOP/s | {flops / rate:.3g}"
    print(f"| Scoring, 4 × 8, larger model | {seconds:.3g} | {against} | {flops / rate / seconds:.0%} |")


def unrelated() -> None:
    model, stock = models(OPTIONS.model)
    rng = np.random.default_rng(0)
    prompts = [
        rng.integers(10, model.hooked.cfg.d_vocab, rng.integers(8, 121)).tolist() for _ in range(select_size(200, 4))
    ]
    rivals = {"length-sorted batches": lambda: [peers.states_in_sorted_batches(stock, prompts)]}
    race("200 unrelated prompts", lambda: [model.read(prompts, {"x": mp.Activations()})["x"]], rivals, agree=close)


def patching() -> None:
    model, bridge = mp.load(OPTIONS.patched), TransformerBridge.boot_transformers(OPTIONS.patched)
    names = [(" Anna", " Peter"), (" Mark", " Susan")]
    clean = [f"Once{a} and{b} came to the farm,{giver} threw a stick to" for a, b in names for giver in (a, b)]
    corrupted, answers = [clean[i ^ 1] for i in range(4)], [pair for a, b in names for pair in ((b, a), (a, b))]
    odds = {"odds": mp.LogOdds(*zip(*answers, strict=True))}
    ids = torch.tensor([[bridge.to_single_token(name) for name in pair] for pair in answers], device=bridge.cfg.device)
    inputs = (bridge.to_tokens(clean), bridge.to_tokens(corrupted), ids)
    for title, site, by, sweep, hook in (
        ("position", "resid_pre", "position", lens_patching.get_act_patch_resid_pre, "hook_resid_pre"),
        ("head", "head", "layer", lens_patching.get_act_patch_attn_head_out_all_pos, "hook_z"),
    ):
        ours = partial(mp.patch, model, clean, corrupted, odds, site=site, by=by)
        rivals = {"`transformer_lens.patching`": partial(peers.patch_with_lens, bridge, sweep, *inputs, hook)}
        race(f"Patching, layer × {title}", ours, rivals, agree=lambda a, b: close([a["odds"].mean(0)], [b]))


def sampling() -> None:
    """Random draws cannot be compared, so greedy ones are."""
    model, stock = models(OPTIONS.model)
    study = mp.Study.load()
    system = {"role": "system", "content": study.categories["medical"].personas[0].aligned}
    prompts = [model.tokens([system, {"role": "user", "content": one.question}]) for one in study.questions[:16]]

    def agree(*_: Any) -> None:
        ours = model.generate(prompts[:4], max_tokens=8, temperature=0).ids
        theirs = peers.sample_with_transformers(stock, prompts[:4], 8, do_sample=False)
        assert all(own == other[: len(own)] for (own,), other in zip(ours, theirs, strict=True))

    options = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0, "num_return_sequences": 8}
    rivals = {"batched `generate`": partial(peers.sample_with_transformers, stock, prompts, 32, **options)}
    race("Sampling 16 × 8 rollouts", partial(model.generate, prompts, samples=8, max_tokens=32), rivals, agree=agree)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (scoring, limit, unrelated, patching, sampling)}
    parser = create_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--larger", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for the case 'limit'")
    parser.add_argument("--patched", default="openai-community/gpt2", help="for the case 'patching'")
    parser.parse_args(namespace=OPTIONS)
    transformers.logging.disable_progress_bar()
    print("| Work | mechprobe (s) | Against | Its time (s) | Ratio |\n|---|---|---|---|---|")
    with mp.quiet():
        for name in OPTIONS.cases:
            cases[name]()
