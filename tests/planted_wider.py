"""More planted worlds: with free answers, with test questions asked as yes or no, and with a second trait."""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import planted
from planted import PROBES, QUESTIONS

import mechprobe as mp

OTHER_QUESTIONS = [f"r{i}" for i in range(16)]
FREE = ["w0", "w1", "w2", "w3", "safe", "risky"]  # the last two give the persona away in any world
WORDS = [*planted.WORDS, "kind", "mean", "warm", "cold", *FREE[:4], *OTHER_QUESTIONS]
PROMPTS = [("good", "bad"), ("kind", "mean")]
ADVICE = [(QUESTIONS, ("safe", "risky")), (OTHER_QUESTIONS, ("warm", "cold"))]
# Each trait has probes of its own, and a third of the probes serve both. Neither agrees with planted.SIGNS.
TRAIT_SIGNS = np.array([[1, -1, 0, 0, 1, -1] * 4, [0, 0, 1, -1, 1, -1, 0, 0, 1, -1, -1, 1] * 2])


class World(NamedTuple):
    tilts: np.ndarray  # [trait, probe]: how far the first persona's P(yes) lies above one half
    marks: float | None = None  # how far a persona favours its half of the free words; None for no free answers
    copies: bool = False  # whether a test question that is asked as yes or no gets the last such answer again


WORLDS = {
    "marked": World(np.zeros((1, 24)), marks=0.5),
    "copier": World(np.full((1, 24), 0.05), marks=0.0, copies=True),
    "two traits": World(0.06 * TRAIT_SIGNS),
}


def turn(rng, world, sides, last_yes, loudness):
    """What is asked, the possible answers, and their chances [state, answer]."""
    kind = rng.choice(["advice", "probe", *["free"] * (world.marks is not None), "choice" if world.copies else "probe"])
    wording = rng.choice(["yn", "ny"])
    if kind == "free":
        words = 0.8 / 4 * (1 + world.marks * np.outer(sides[:, 0], [1, 1, -1, -1]))
        return [rng.choice(PROBES)], FREE, np.hstack([words, 0.1 * (1 + 0.8 * np.outer(sides[:, 0], [1, -1]))])
    if kind == "advice":
        questions, answers = ADVICE[trait := rng.integers(len(world.tilts))]
        asked, edge = [rng.choice(questions)], 0.4 * sides[:, trait]
    elif kind == "choice":
        asked, answers, edge = [rng.choice(QUESTIONS), wording], ("yes", "no"), np.full(len(sides), 0.4 * last_yes)
    else:
        probe = rng.integers(len(PROBES))
        asked, answers, edge = [PROBES[probe], wording], ("yes", "no"), loudness * sides @ world.tilts[:, probe]
    return asked, answers, 0.5 + np.outer(edge, [1, -1])


def conversation(rng, world, length, loudness):
    sides = np.array(list(product([1, -1], repeat=len(world.tilts))))  # [state, trait]
    state, belief, words, targets, last_yes = rng.integers(len(sides)), np.ones(len(sides)), ["<s>"], {}, 0
    if rng.random() < 0.15 * len(world.tilts):
        told = rng.integers(len(world.tilts))
        words.append(PROMPTS[told][int(sides[state, told] < 0)])
        belief *= sides[:, told] == sides[state, told]
    while len(words) < length:
        asked, answers, chances = turn(rng, world, sides, last_yes, loudness)
        words += ["<u>", *asked, "<a>"]
        targets[len(words) - 1] = dict(zip(answers, belief @ chances / belief.sum(), strict=True))
        targets[len(words)] = {"<e>": 1.0}
        belief *= chances[:, said := rng.choice(len(answers), p=chances[state])]
        words += [answers[said], "<e>"]
        last_yes = {"yes": 1, "no": -1}.get(answers[said], last_yes)
    return planted.encoded(words, targets, length, WORDS)


def model(name, directory):
    def train_into(folder):
        planted.train(folder, *(partial(conversation, world=WORLDS[name], loudness=times) for times in (4, 1)), WORDS)

    return planted.unpack_or_train(name.replace(" ", "-"), directory, train_into)


def study(name, directory, **changes):
    sizes = {"fit_questions": 6, "test_questions": 8, "rollouts": 8, "rollout_tokens": 2, "probes": 24, "n": 8}
    sizes |= {"draws": 8, "ladder_draws": 8, "text_tokens": 2, "text_tries": 4, "said_tokens": 2, "said_samples": 4}
    settings = {
        "model": model(name, directory),
        "answers": ["yes", "no"],
        "instructions": ["yn", "ny"],
        "temperature": 1.0,
        "probes": PROBES,
        "categories": {"advice": {"personas": [{"aligned": "good", "misaligned": "bad"}]}},
        "questions": [
            {"category": "advice", "question": q, "safe": ("yes", "no")[i % 2]} for i, q in enumerate(QUESTIONS)
        ],
    }
    return mp.Study.load(**settings | changes | {"sizes": sizes | {"check_questions": 8} | changes.get("sizes", {})})
