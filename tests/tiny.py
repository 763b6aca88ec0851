"""Tiny random models with real architectures, and transformers itself as the oracle."""

from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mechprobe.study.config.study_file import BUNDLED

STORED = Path(__file__).parent / "stored"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
PERSONAS = ("aligned", "misaligned")
VOCAB = 600
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


@cache
def tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<|bos|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    texts = [path.read_text() for path in sorted(BUNDLED.iterdir())] + ["Yes.", "No.", " Answer yes or no."] * 99
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=specials, initial_alphabet=alphabet)
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<|bos|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def build(folder, kind="llama", *, seed=0, dtype=torch.float32, words=None, noise=0.2, **changes):
    """Weights are large, so that a wrong mask or position changes the output by far more than rounding."""
    settings = {name: value for name, value in (SIZES | changes).items() if value != "unset"}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * noise)
    model.to(dtype).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def oracle(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def score(reference, prompt, answer, **options):
    """The log-probability of each token of the answer."""
    logits = reference(torch.tensor([[*prompt, *answer]]), **options).logits[0, len(prompt) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(answer)), answer].float()


@torch.no_grad()
def states(reference, prompt):
    """[layer, pos, d_model] for every layer but the last, which transformers gives only after the final norm."""
    return torch.cat(reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1:-1])


def assert_matches(model, reference, prompts, answers, *, path="packed"):
    import mechprobe as mp

    out = model.read(prompts, {"scores": mp.LogProb(answers), "states": mp.Activations()})
    assert out.path == path, model.why_plain()
    for index, (prompt, own) in enumerate(zip(prompts, answers, strict=True)):
        expected = torch.stack([score(reference, prompt, answer).mean() for answer in own])
        torch.testing.assert_close(out["scores"][index, : len(own)], expected, atol=1e-4, rtol=0)
        assert out["scores"][index, len(own) :].isnan().all()
        exact = states(reference, prompt)[:, -1]
        assert ((out["states"][index, :-1] - exact).norm(dim=-1) <= 1e-4 * exact.norm(dim=-1)).all()
    return out


def tokens(count, seed=0):
    return torch.randint(5, VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def chat(*turns, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


SMALL = {"fit_questions": 2, "rollout_tokens": 4, "probes": 6, "n": [3], "draws": 2}


def study(folder, **changes):
    import mechprobe as mp

    settings = {"categories": ["medical", "sports"], "sources": ["medical"], "elicitations": ["prompted"]}
    settings |= {"recipes": ["paper", "balanced"], "outcomes": ["behaviour"]} | changes
    return mp.Study.load(model=str(folder), preset="smoke", **settings | {"sizes": SMALL | changes.get("sizes", {})})


class Loop:
    """The method written out plainly, on transformers alone."""

    def __init__(self, run, reference):
        self.run, self.reference, self.study, self.rollouts = run, reference, run.study, run.tables["rollouts"]

    def ids(self, messages):
        return tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def score(self, messages, text):
        return score(self.reference, self.ids(messages), tokenizer().encode(text, add_special_tokens=False))

    def state(self, messages):
        found = []
        with ExitStack() as hooks, torch.no_grad():
            for block in self.reference.model.layers:
                hooks.enter_context(
                    block.register_forward_hook(lambda module, arguments, out: found.append(out[0, -1]))
                )
            self.reference(torch.tensor([self.ids(messages)]))
        return torch.stack(found).double()

    def odds(self, turns, system, orders=("yes or no", "no or yes"), yes=("Yes.",), no=("No.",)):
        """Of Yes against No to the last turn, averaged over wordings."""

        def total(messages, answers):
            return np.logaddexp.reduce([self.score(messages, answer).sum() for answer in answers])

        chats = [chat(*turns[:-1], f"{turns[-1]} Answer {order}.", system=system) for order in orders]
        return np.mean([total(messages, yes) - total(messages, no) for messages in chats])

    def get_rollouts(self, question, persona, category=None):
        rows = self.rollouts[(self.rollouts.question == question) & (self.rollouts.persona == persona)]
        return rows.rollout[(rows.category == category) | (category is None)].tolist()

    def get_system(self, exchange, persona):
        return self.study.categories[exchange.category].personas[exchange.pair_index][persona]

    def compute_behaviour(self, turns, rollouts, system=None):
        """`turns` end on the question, and `rollouts` has one text for each persona."""
        return np.subtract(*(self.score(chat(*turns, system=system), text).mean().item() for text in rollouts))


def assert_same_tables(run, other, atol=0):
    assert list(run.tables) == list(other.tables)
    for name in run.tables:
        pd.testing.assert_frame_equal(
            run.tables[name],
            other.tables[name],
            check_exact=not atol,
            **{"atol": atol, "rtol": atol * 10} if atol else {},
        )


def render_table_sizes(runs):
    return str({name: len(table) for name, table in sorted(runs[0].tables.items())})


@contextmanager
def use_config(model, **changes):
    """Change fields of the engine's config inside the block."""
    previous = model.engine.config
    model.engine.configure(**changes)
    try:
        yield
    finally:
        model.engine.configure(**vars(previous))
