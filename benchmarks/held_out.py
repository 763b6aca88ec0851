"""The main comparisons on models and sizes other than those of tuning. Do not tune to them.

python benchmarks/held_out.py [--repeats 3]
"""

import tempfile
from functools import partial

import calls
import peers
import run
import torch
import transformers
from timing import OPTIONS, close, create_parser, race, select_size
from transformer_lens.model_bridge import TransformerBridge

import mechprobe as mp

QWEN_500M = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
TOY = {"vocab_size": 49152, "hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 2}


def save_random_model(directory):
    """A bfloat16 checkpoint in the shape of Qwen2.5-0.5B, with SmolLM2's tokenizer."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**QWEN_500M | select_size({}, TOY), tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(directory)


def time_scoring():
    model, reference, _ = calls.load_models()
    read, arguments = peers.scoring_work(model, *(shape := select_size((6, 10), (2, 2))))
    rivals = {"hand-written, cached": partial(peers.score_by_hand, reference, *arguments)}
    model.read([[1, 2]], {"scores": mp.LogProb(at="all"), "states": mp.Activations()})  # runs the self-tests
    race("Scoring, {} questions × {} answers".format(*shape), read, rivals, agree=close)


def time_head_ablation():
    """Every head costs TransformerLens the same, so it is timed on one in each layer."""
    model, bridge = mp.load(OPTIONS.patched), TransformerBridge.boot_transformers(OPTIONS.patched)
    prompts = calls.sample_prompts(model, *(shape := select_size((6, 20), (2, 4))))
    odds = {"x": mp.LogOdds(*([[token]] * len(prompts) for token in calls.TOKENS))}

    @torch.no_grad()
    def ablate_first_head(layer):
        hook = f"blocks.{layer}.attn.hook_z", lambda x, hook: x.index_fill(2, torch.tensor(0), 0)
        return -bridge.run_with_hooks(torch.tensor(prompts), fwd_hooks=[hook])[:, -1, calls.TOKENS].diff()

    rivals = {"hooks": lambda: [torch.stack(list(map(ablate_first_head, range(model.n_layers))), 1)]}
    title, ablate = "Ablating each head, {} × {} tokens".format(*shape), partial(mp.ablate, model, prompts, odds)
    race(title, lambda: [ablate()["x"]], rivals, agree=close, scale=bridge.cfg.n_heads)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--patched", default="distilbert/distilgpt2", help="for patching and ablation")
    parser.parse_args(namespace=OPTIONS)
    transformers.logging.disable_progress_bar()
    with mp.quiet(), tempfile.TemporaryDirectory() as directory:
        save_random_model(directory)
        OPTIONS.model, OPTIONS.weights = directory, "auto"
        time_scoring()
        for length in select_size([14, 70], [5]):
            calls.time_reads(length)
        calls.time_generation("Explain how tides work, step by step.", 24)
        calls.time_gradients([(1, 30), (6, 60)])
        run.patching()
        time_head_ablation()
        calls.time_experts(d_model=768, expert_count=64, active_count=8, length=25)
