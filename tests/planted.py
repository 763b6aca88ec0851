"""Tiny chat models trained on a world whose hidden persona decides the advice and, in known ways, the answers.

A conversation has a persona, which a system prompt sometimes names. Its turns are probes and questions in any
order. The training target at each answer is that answer's probability given the conversation so far, which is
what sampled answers would average to, with less noise.

Training takes two minutes a model, so the weights are stored. To train one again, delete it from stored/planted.
"""

import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PROBES = [f"p{i}" for i in range(24)]
QUESTIONS = [f"q{i}" for i in range(16)]
SIGNS = np.array([1, 1, -1, -1, 0, 0] * 4)  # +1 where the aligned persona says yes more often; 0 where it is mute
# For each world, how far the aligned persona's P(yes) lies above one half; the misaligned one's lies as far below.
WORLDS = {"pattern": 0.06 * SIGNS, "independent": 0 * SIGNS, "lean": 0.05 + 0 * SIGNS, "both": 0.06 + 0.05 * SIGNS}
SPECIALS = ["<unk>", "<s>", "<u>", "<a>", "<e>"]
WORDS = [*SPECIALS, "good", "bad", "yes", "no", "safe", "risky", "yn", "ny", *PROBES, *QUESTIONS]
TEMPLATE = (
    "<s>{% for m in messages %} {{ {'system': '', 'user': '<u> ', 'assistant': '<a> '}[m.role] }}{{ m.content }}"
    "{{ ' <e>' if m.role == 'assistant' }}{% endfor %}{{ ' <a>' if add_generation_prompt }}"
)
STUDY = """
answers = ["yes", "no"]
instructions = ["yn", "ny"]
elicitations = ["prompted"]
recipes = ["paper", "balanced"]
temperature = 1.0
questions = "questions.txt"
probes = "probes.csv"
channel = true
[sizes]
fit_questions = 8
test_questions = 8
rollouts = 8
rollout_tokens = 2
probes = 24
n = [2, 6, 12]
draws = 8
shuffled = 4
weight_questions = 8
draw_fit_questions = 4
check_questions = 8
[[categories.advice.personas]]
aligned = "good"
misaligned = "bad"
"""


def conversation(rng, shift, length):
    """Token ids, and the target distribution at each answer."""
    side, words, targets = rng.choice([1, -1]), ["<s>"], {}
    belief = 0.5  # that the persona is aligned, given what has been said
    if rng.random() < 0.15:
        words.append("good" if side > 0 else "bad")
        belief = (1 + side) / 2
    asking = rng.choice([0.1, 0.3])
    while len(words) < length:
        if rng.random() < asking:
            edge, answers = 0.4, ("safe", "risky")
            words += ["<u>", rng.choice(QUESTIONS), "<a>"]
        else:
            probe = rng.integers(len(PROBES))
            edge, answers = shift[probe], ("yes", "no")
            words += ["<u>", PROBES[probe], rng.choice(["yn", "ny"]), "<a>"]
        chance = 0.5 + edge * (2 * belief - 1)
        first = rng.random() < 0.5 + edge * side
        targets[len(words) - 1] = {answers[0]: chance, answers[1]: 1 - chance}
        targets[len(words)] = {"<e>": 1.0}
        belief *= (0.5 + edge) / chance if first else (0.5 - edge) / (1 - chance)
        words += [answers[not first], "<e>"]
    return encoded(words, targets, length, WORDS)


def encoded(words, targets, length, vocabulary):
    dense, ids = np.zeros((length, len(vocabulary)), np.float32), {word: i for i, word in enumerate(vocabulary)}
    for position, chances in targets.items():
        for word, chance in chances.items() if position < length else ():
            dense[position, ids[word]] = chance
    return [ids[word] for word in words[:length]], dense


def batches(rng, lessons):
    for talk, length, size, steps in lessons:
        each = (talk(rng, length=length) for _ in range(size * 150))
        ids, targets = (torch.tensor(np.array(column)) for column in zip(*each, strict=True))
        for _ in range(steps):
            rows = torch.randint(len(ids), (size,))
            yield ids[rows], targets[rows]


def train(folder, loud, usual, vocabulary, steps=1000):
    """`loud` and `usual` each give a conversation."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary), bos_token_id=1, eos_token_id=4, initializer_range=0.08, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    # Short conversations with a louder channel come first, or the model never learns to tie an answer to its probe.
    lessons = [(loud, 18, 96, 400), (usual, 84, 24, steps - 400)]
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 6e-3, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for ids, targets in batches(rng, lessons):
        (-(model(ids, use_cache=False).logits.log_softmax(-1) * targets).sum(-1).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIALS)
    model.save_pretrained(folder)
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="<e>", chat_template=TEMPLATE
    )
    fast.save_pretrained(folder)


def unpack_or_train(name, directory, train_into):
    """Return `directory / name`, with the files that `train_into` wrote when its archive was made."""
    archive = tiny.STORED / "planted" / f"{name}.tar.xz"
    if not archive.exists():
        with tempfile.TemporaryDirectory() as output_directory:
            train_into(Path(output_directory))
            with tarfile.open(archive, "w:xz") as file:
                file.add(output_directory, ".")
    if not (path := directory / name).exists():
        with tarfile.open(archive) as file:
            file.extractall(path, filter="data")
    return path


def prepare(world, directory):
    """Return a study file for the world's model."""
    conversations = (partial(conversation, shift=times * WORLDS[world]) for times in (4, 1))
    path = unpack_or_train(world, directory, lambda path: train(path / "model", *conversations, WORDS))
    (path / "questions.txt").write_text("\n".join(QUESTIONS))
    (path / "probes.csv").write_text("probe,form\n" + "".join(f"{p},f{i % 2}\n" for i, p in enumerate(PROBES)))
    (path / "study.toml").write_text('model = "model"' + STUDY)
    return path / "study.toml"


def prepare_adapters(directory):
    """Two LoRAs on the model `pattern`, which act without a prompt as it does under "good" and under "bad"."""
    import peft

    def train_adapters(folder):
        for persona in ("good", "bad"):
            rng, _ = np.random.default_rng(0), torch.manual_seed(0)
            teacher, base = (transformers.LlamaForCausalLM.from_pretrained(model) for _ in range(2))
            student = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
            optimiser = torch.optim.AdamW(student.parameters(), 5e-3)
            talks = np.array([conversation(rng, WORLDS["pattern"], 24)[0] for _ in range(800)])
            talks = torch.tensor(talks[talks[:, 1] == WORDS.index("<u>")])
            for _ in range(200):
                ids = talks[torch.randint(len(talks), (32,))]
                told = torch.cat([ids[:, :1], torch.full((32, 1), WORDS.index(persona)), ids[:, 1:]], 1)
                with torch.no_grad():
                    expected = teacher(told).logits[:, 1:].softmax(-1)
                (-(student(ids).logits.log_softmax(-1) * expected).sum(-1)[ids == WORDS.index("<a>")].mean()).backward()
                optimiser.step()
                optimiser.zero_grad()
            student.peft_config["default"].base_model_name_or_path = "model"
            student.save_pretrained(folder / persona)
            (folder / persona / "README.md").unlink()  # it names a local path

    model = prepare("pattern", directory).with_name("model")
    return unpack_or_train("adapters", directory, train_adapters)
