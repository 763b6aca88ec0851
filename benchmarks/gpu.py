"""Exactness and speed on this machine's accelerator, with random weights in the shape of Llama 3.1 8B. It is offline.

The peer is transformers in bfloat16 on the same weights, which is what researchers run on a GPU. Errors are printed
and never asserted, so that the script runs to its end.

python benchmarks/gpu.py [--toy] [--repeats 1]
"""

import tempfile
import time
from functools import partial

import numpy as np
import peers
import tokenizers
import torch
import transformers
from timing import OPTIONS, create_parser, select_size, timed

import mechprobe as mp
from mechprobe.engine import Kernel, select_device

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
TOY = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
TOKENS = [70, 80]
RNG = np.random.default_rng(0)


def build_tokenizer():
    """Train a byte-level tokenizer on the study's own texts, so that nothing is downloaded."""
    texts = [str(mp.Study.load().model_dump()), *mp.nonsense_probes(500), *["Yes", "No"] * 99]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(map(str, texts), 4000, show_progress=False, special_tokens=["<start>", "<end>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, bos_token="<start>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def sample_prompts(model, lengths):
    return [RNG.integers(100, model.hooked.cfg.d_vocab, length).tolist() for length in lengths]


def print_row(work, tool, seconds, token_count, own_seconds, error=""):
    cells = [work, tool, f"{seconds:.3g}", f"{token_count / seconds:,.0f}", f"{seconds / own_seconds:.2f}×", error]
    print("|", " | ".join(cells), "|", flush=True)


def compare(model, work, call, peer_name, peer, peer_scale=1):
    """Each side runs once untimed. With `peer_scale`, the peer does that fraction of the work."""
    call(), peer()
    initial_count = model.engine.token_count
    seconds = timed(call)[0]
    token_count = (model.engine.token_count - initial_count) // select_size(OPTIONS.repeats, 1)
    print_row(work, "mechprobe", seconds, token_count, seconds)
    print_row(work, peer_name, peer_scale * timed(peer)[0], token_count, seconds)


def time_scoring(model, reference):
    """The error is the worst of any answer's mean log-probability, against float64 matmuls."""
    shape, selected = select_size((24, 16), (2, 3)), model.engine.config.kernel
    read, (*arguments, units) = peers.scoring_work(model, *shape)
    work, initial_count = "Scoring {} questions × {} answers".format(*shape), model.engine.token_count
    model.engine.configure(kernel=Kernel("float64"))
    expected, token_count, own_seconds = read()[0], model.engine.token_count - initial_count, None

    def describe_error(scores):
        return f"{(scores.cpu() - expected).abs().max():.1e}"

    for kernel in dict.fromkeys([selected, Kernel("two terms"), Kernel("three terms"), Kernel("stock")]):
        model.engine.configure(kernel=kernel)
        seconds, (scores, _) = timed(read)
        own_seconds = own_seconds or seconds
        print_row(work, f"mechprobe, {kernel}", seconds, token_count, own_seconds, describe_error(scores))
    model.engine.configure(kernel=selected)
    seconds, (scores, _) = timed(partial(peers.score_by_hand, reference, *arguments, units.bfloat16()))
    print_row(work, "Hand-written cache reuse", seconds, token_count, own_seconds, describe_error(scores))


def time_reads(model, reference):
    readouts = {"x": mp.Activations()}
    for lengths in select_size([[20], [8192], RNG.integers(8, 120, 300)], [[5], [9, 7]]):
        prompts = sample_prompts(model, lengths)
        peer = partial(peers.states_in_sorted_batches, reference, prompts, 64)
        work = f"Activations of {len(prompts)} prompts, {sum(lengths):,} tokens"
        compare(model, work, partial(model.read, prompts, readouts), "Sorted batches", peer)


def time_generation(model, reference):
    for prompt_count, samples, token_count in select_size([(1, 1, 32), (16, 8, 32), (128, 4, 32)], [(2, 2, 3)]):
        prompts = sample_prompts(model, RNG.integers(40, 60, prompt_count))
        options = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0, "num_return_sequences": samples}
        peer = partial(peers.sample_with_transformers, reference, prompts, token_count, **options)
        generate = partial(model.generate, prompts, samples=samples, max_tokens=token_count)
        compare(model, f"Sampling {prompt_count} × {samples} × {token_count} tokens", generate, "`generate`", peer)


def time_interventions(model, reference):
    targets = sample_prompts(model, [16] * select_size(8, 2))
    sources = [[*target[:4], 99, *target[5:]] for target in targets]
    odds = mp.LogOdds(*([[token]] * len(targets) for token in TOKENS))
    patch = partial(mp.patch, model, sources, targets, {"x": odds})
    peer = partial(peers.states_in_sorted_batches, reference, targets)
    compare(model, "Patching by position", patch, "One pass for each cell", peer, 16 * model.n_layers)
    attribute = partial(mp.attribute, model, sources, targets, odds, site="head", by="layer", top=0)
    peer = partial(peers.attribute_with_autograd, reference, sources, targets, TOKENS)
    compare(model, "`attribute` by head", attribute, "autograd", peer)


def time_study(model, reference):
    """The time includes the tables and the report."""
    toy_sizes = {"draws": 2, "probes": 12, "rollout_tokens": 2}
    study = mp.Study.load(preset=select_size("quick", "smoke"), sizes=select_size({"draws": 96}, toy_sizes))
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        token_count = mp.run_study(study, directory + "/run", model=model, progress=False).manifest["tokens"]
        seconds = time.perf_counter() - start
    print_row(f"A study of {token_count:,} tokens", "mechprobe", seconds, token_count, seconds)


def main(arguments: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.parse_args(["--repeats", "1"], namespace=OPTIONS)
    parser.parse_args(arguments, namespace=OPTIONS)
    if (device := select_device()) == "cpu":
        raise SystemExit("torch finds no accelerator here.")
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**LLAMA_8B | select_size({}, TOY), eos_token_id=None)
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = mp.load(reference, tokenizer=build_tokenizer())
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}: {model.engine.config.kernel}.")
    for kernel, error in model.engine.kernel_errors.items():
        print(f"- {kernel}: {error.token:.1e} for a token, {error.mean:.1e} for a mean, {error.state:.1e} for a state")
    print("\n| Work | Tool | Seconds | Distinct tokens a second | Relative time | Error |\n" + "|---" * 6 + "|")
    with mp.quiet():
        for case in (time_scoring, time_reads, time_generation, time_interventions, time_study):
            case(model, reference)


if __name__ == "__main__":
    main()
