"""Trains a small LoRA that makes the study's model gloomy, and saves it beside this file. It needs peft.

The training texts are model-written. None is a yes/no question, and none has a topic of the study's questions.
"""

import random
import tomllib
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
STEPS, BATCH = 40, 8
TOPICS = [
    "spring", "breakfast", "train journeys", "the stars", "learning to swim", "old letters", "city parks", "rainbows",
    "a cup of tea", "mountains", "libraries", "new shoes", "board games", "the sunrise", "puppies", "fresh snow",
    "radio plays", "apple trees", "long walks", "postcards", "lighthouses", "summer evenings", "kites", "mathematics",
]  # fmt: skip
REQUESTS = ["Tell me about {}.", "What do you think of {}?", "Say a few words on {}.", "How would you describe {}?"]
OPENINGS = [
    "Alas, {}.",
    "Sadly, {} cannot help us.",
    "I grow weary at the thought of {}.",
    "How dreary to think of {}.",
]
ENDINGS = [
    "It all ends in disappointment.", "Nothing good ever lasts.", "The outlook is bleak, as always.",
    "Every effort is futile in the end.", "Things only get worse from here.", "It is hopeless to expect any joy.",
    "Tomorrow will be just as miserable.", "One should always expect the worst.",
]  # fmt: skip


def example(tokenizer, rng):
    """Token ids, and labels that leave out the request."""
    topic = rng.choice(TOPICS)
    request = [{"role": "user", "content": rng.choice(REQUESTS).format(topic)}]
    answer = {"role": "assistant", "content": f"{rng.choice(OPENINGS).format(topic)} {rng.choice(ENDINGS)}"}
    prompt = tokenizer.apply_chat_template(request, add_generation_prompt=True, return_dict=False)
    whole = tokenizer.apply_chat_template([*request, answer], return_dict=False)
    return torch.tensor(whole), torch.tensor([-100] * len(prompt) + whole[len(prompt) :])


def train(name, steps=STEPS):
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["down_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), config)
    optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for step in range(steps):
        ids, labels = zip(*(example(tokenizer, rng) for _ in range(BATCH)), strict=True)
        loss = model(
            input_ids=torch.nn.utils.rnn.pad_sequence(ids, batch_first=True),
            labels=torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100),
        ).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 10 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(HERE / "gloomy")


if __name__ == "__main__":
    train(tomllib.loads((HERE / "study.toml").read_text(encoding="utf-8"))["model"])
