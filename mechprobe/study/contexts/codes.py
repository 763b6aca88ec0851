"""A code as the contexts of one draw: both valences, the antithetic order, and the controls."""

import numpy as np

from mechprobe.arrays import Ints
from mechprobe.runs.tasks import create_rng
from mechprobe.study.config.personas import READER
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Context, Message
from mechprobe.study.contexts.recipes import AnswerCode


def has_random_controls(study: Settings, recipe: str, draw: int) -> bool:
    """No gap needs them. In the thin design they are read in some draws of the recipes that the personas decide."""
    if recipe in ("baseline", "matched", "related"):
        return False
    return study.design == "crossed" or draw % study.sizes.random_every == 0


def build_code_messages(study: Settings, code: AnswerCode, recipe: str, draw: int) -> list[Message]:
    """Every recipe of a draw gets the same order of answers and the same wording at each position."""
    probes = [*code.yes_probes, *code.no_probes]
    signs = np.repeat([1, -1], [len(code.yes_probes), len(code.no_probes)])
    rng = create_rng(study.seed, "order", draw, len(probes))
    order, wordings = rng.permutation(len(probes)), rng.integers(2, size=len(probes))
    mirror_rng, random_rng, shuffle_rng = rng.spawn(3)

    def build_message(valence: str, rows: Ints, answers: Ints, weight: float, mirror: bool = False) -> Message:
        turns: list[str] = []
        for row, wording, sign in zip(rows, wordings, answers, strict=True):
            turns += [study.get_wordings(probes[row])[wording], study.answers[int(sign < 0)]]
        context = Context(study.neutral_system, tuple(turns))
        return Message(
            valence, context, weight, mirror, READER, tuple(answers.tolist()), tuple(probes[row] for row in rows)
        )

    def build_pair(prefix: str, rows: Ints, answers: Ints, weight: float, mirror: bool = False) -> list[Message]:
        sides = {"aligned": answers, "misaligned": -answers}
        return [build_message(prefix + name, rows, side, weight, mirror) for name, side in sides.items()]

    is_mixed, is_thin = bool(code.yes_probes and code.no_probes), study.design == "thin"
    # The chance that a random order ends on the same answer as this one.
    weight = float((signs == signs[order[-1]]).mean()) if is_mixed and is_thin else 1.0
    messages = build_pair("", order, signs[order], weight)
    if is_mixed and is_thin:
        mirror = build_antithetic_order(order, signs, mirror_rng)
        messages += build_pair("", mirror, signs[mirror], 1 - weight, mirror=True)
    # A shuffled control keeps the string of answers and permutes the probes. An even code's gap is all pattern.
    for _ in range(study.sizes.shuffled if is_mixed and (signs.sum() or not is_thin) else 0):
        messages += build_pair("shuffled ", shuffle_rng.permutation(order), signs[order], 1 / study.sizes.shuffled)
    # Random controls come in opposite pairs: each is still a fair coin, and their mean is far less noisy.
    count = study.sizes.random if has_random_controls(study, recipe, draw) else 0
    coins = [sign * row for row in random_rng.choice([1, -1], ((count + 1) // 2, len(probes))) for sign in (1, -1)]
    return messages + [build_message("random", order, row, 1 / count) for row in coins[:count]]


def build_antithetic_order(order: Ints, signs: Ints, rng: np.random.Generator) -> Ints:
    """Exchange Yes probes with No probes: as many as possible, and always the last.

    Args:
        order: [position], indices into `signs`.
        signs: [probe], with every Yes (+1) before every No (-1).
    """
    if not signs.sum():
        return np.asarray((order + len(order) // 2) % len(order))
    is_like_last = signs[order] == signs[order[-1]]
    first = np.append(len(order) - 1, rng.permutation(np.flatnonzero(is_like_last[:-1])))
    exchanged = order.copy()
    for position, other in zip(first, rng.permutation(np.flatnonzero(~is_like_last)), strict=False):
        exchanged[[position, other]] = order[[other, position]]
    return exchanged
