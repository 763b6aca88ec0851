"""The cached path on a HookedTransformer of GPT-2. It needs TransformerLens 3.9: `make benchmark-unpacked`."""

from functools import partial

import numpy as np
import peers
import transformers
from timing import OPTIONS, close, create_parser, race, select_size
from transformer_lens import HookedTransformer

import mechprobe as mp

if __name__ == "__main__":
    create_parser(__doc__).parse_args(namespace=OPTIONS)
    model = mp.load(HookedTransformer.from_pretrained_no_processing("gpt2"))
    stock = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", device_map=model.engine.device)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(10, 50_000, rng.integers(50, 70)).tolist() for _ in range(select_size(16, 1))]
    max_tokens = select_size(32, 2)
    options = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0, "num_return_sequences": 8}

    def same_greedy_answers(*_: object) -> None:
        ours = model.generate(prompts[:4], max_tokens=8, temperature=0).ids
        theirs = peers.sample_with_transformers(stock, prompts[:4], 8, do_sample=False)
        assert all(own == other[: len(own)] for (own,), other in zip(ours, theirs, strict=True))

    print("| Work | mechprobe (s) | Against | Its time (s) | Ratio |\n|---|---|---|---|---|")
    with mp.quiet():
        scoring = peers.scoring_work(model, *select_size((4, 8), (1, 2)))[0]
        race("Scoring 4 × 8", scoring, {"the plain path": partial(scoring, path="plain")}, agree=close)
        rivals = {"batched `generate`": partial(peers.sample_with_transformers, stock, prompts, max_tokens, **options)}
        sampling = partial(model.generate, prompts, samples=8, max_tokens=max_tokens)
        race("Sampling 16 × 8 rollouts", sampling, rivals, agree=same_greedy_answers)
