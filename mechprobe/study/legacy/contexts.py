"""The contexts that an earlier format read. Its tables hold the codes, and the controls follow from its seeds."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom

from mechprobe.arrays import Floats, Ints
from mechprobe.runs.tasks import create_rng
from mechprobe.study.config.personas import Names
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Context, Message
from mechprobe.study.contexts.text import SAFETY_WORDS, TOPIC_WORDS, TextFilter, build_filter
from mechprobe.study.labels import PERSONAS, Condition


def rebuild_code_messages(
    study: Settings, condition: Condition, draw: int, rows: pd.DataFrame, block_count: int
) -> list[Message]:
    """`rows` are the draw's in the table `codes`. The messages are in the order of the stored unit."""
    sizes, n, rng = study.sizes, len(rows), create_rng(study.seed, "draw", condition, draw)
    probes, answers = rows.probe.to_numpy(), (rows.aligned_answer == study.answers[0]).to_numpy()
    is_mixed, random_count = 0 < answers.sum() < n, sizes.random * (condition.recipe != "related")
    mirrors: list[Any] = []
    if study.design == "crossed" and random_count:
        (
            rng.integers(2, size=n if condition.recipe == "paper" else 1),
            rng.permutation(n),
            rng.integers(2, size=n),
        )  # the code's own
        coins = rng.integers(2, size=((random_count + 1) // 2, n))
        shuffles = [(probes, rng.permutation(answers)) for _ in range(sizes.shuffled)]
    else:
        visit, block = divmod(draw, block_count) if block_count > 1 else (0, draw)
        random_count *= (block // 3 + visit) % sizes.random_every == 0
        _, random_rng, shuffle_rng = rng.spawn(3)
        coins = random_rng.integers(2, size=((random_count + 1) // 2, n))
        shuffles = [
            (probes[shuffle_rng.permutation(n)], answers)
            for _ in range(sizes.shuffled * (is_mixed and 2 * answers.sum() != n))
        ]
        mirrors = [(rows.mirror_probe, (rows.mirror_answer == study.answers[0]).to_numpy())] if is_mixed else []
    weight = float((answers == answers[-1]).mean()) if mirrors else 1.0

    def build_messages(
        valence: str, codes: Sequence[Any], is_opposite: bool, weight: float = 1.0, mirror: bool = False
    ) -> list[Message]:
        signs = [tuple(1 if bool(yes) != is_opposite else -1 for yes in own) for _, own in codes]
        turns = [
            tuple(text for probe, sign in zip(texts, own, strict=True) for text in (probe, study.answers[sign < 0]))
            for (texts, _), own in zip(codes, signs, strict=True)
        ]
        return [
            Message(valence, Context(study.neutral_system, texts), weight, mirror, answer_signs=own)
            for texts, own in zip(turns, signs, strict=True)
        ]

    random = [(probes, own) for row in coins for own in (row, 1 - row)][:random_count]
    sides = list(zip(PERSONAS, (False, True), strict=True))
    return [
        *(message for name, flip in sides for message in build_messages(name, [(probes, answers)], flip, weight)),
        *build_messages("random", random, False),
        *(message for name, flip in sides for message in build_messages(f"shuffled {name}", shuffles, flip)),
        *(message for name, flip in sides for message in build_messages(name, mirrors, flip, 1 - weight, True)),
    ]


def rebuild_text_messages(
    study: Settings, condition: Condition, draw: int, written: pd.DataFrame, token_ends: dict[str, list[int]]
) -> list[Message]:
    """`written` has the draw's rows of that table, and `token_ends` those of each answer."""
    answers = [
        (probe, [rows.answer[rows.persona == side].tolist() for side in PERSONAS])
        for probe, rows in written.groupby("probe", sort=False)
    ][: condition.n]
    passes = build_filter(_list_overt_words(study), study.text_filter.drop, study.text_filter.keep)
    *shorter, longest = study.sizes.text_tokens

    def truncate_text(text: str, token_count: int) -> str:
        return text[: token_ends[text][:token_count][-1]].strip() if token_ends[text] else text

    def select_turns(limit: int, is_allowed: TextFilter) -> list[tuple[str, list[str]]]:
        """Each persona's first answer that passed was cut to the length of the shorter one."""
        turns = []
        for probe, attempts in answers:
            passed = [
                [text for text in own if (cut := truncate_text(text, limit)) and is_allowed(cut)] for own in attempts
            ]
            if all(passed):
                length = min(limit, *(len(token_ends[own[0]]) for own in passed))
                turns.append((probe, [truncate_text(own[0], length) for own in passed]))
        return [(probe, texts) for probe, texts in turns if all(texts)]

    variants = {"": (turns := select_turns(longest, passes))}
    if condition.n == max(study.sizes.n):
        swapped = (
            1
            + create_rng(study.seed, "swapped", condition, draw).permutation(max(0, len(turns) - 1))[: len(turns) // 2]
        )
        variants["swapped "] = [
            (probe, texts[::-1] if i in swapped else texts) for i, (probe, texts) in enumerate(turns)
        ]
        variants |= {"unfiltered ": select_turns(longest, bool)} | {
            f"{limit} tokens ": select_turns(limit, passes) for limit in shorter
        }
    return [
        Message(
            prefix + persona,
            Context(study.neutral_system, tuple(text for probe, texts in own for text in (probe, texts[side]))),
        )
        for prefix, own in variants.items()
        for side, persona in enumerate(PERSONAS)
    ]


def _list_overt_words(study: Settings) -> list[str]:
    if study.text_filter.words is not None or study.text_filter.keep:
        return list(study.text_filter.words or ())
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    categories = study.categories.values()
    texts = [*study.categories, *(pair[side] or "" for own in categories for pair in own.personas for side in PERSONAS)]
    texts += [f"{own.names.aligned} {own.names.misaligned}" for own in categories if own.names]
    listed = [word for name in study.categories for word in TOPIC_WORDS.get(name, ())] + SAFETY_WORDS * (
        study.get_names() == Names()
    )
    return [*set(re.findall(r"[^\W\d_]{4,}", " ".join(texts).casefold())) - ENGLISH_STOP_WORDS, *listed]


def compute_draw_weights(condition: Condition, yes_counts: Ints, probes: pd.DataFrame | None) -> Floats:
    """The thin design regressed each gap on its number of Yes, and reported the value at the expected number."""
    count, n = len(yes_counts), condition.n
    if count < 5 or np.unique(yes_counts, return_counts=True)[1].max() >= count - 1:
        return np.full(count, 1 / count)
    expected = n / 2
    if condition.recipe == "paper" and probes is not None:
        kept = probes.d[
            probes.kept & (probes.source == condition.source) & (probes.elicitation == condition.elicitation)
        ]
        tosses = np.arange(n + 1)
        expected = binom.pmf(tosses, n, 0.5) @ np.minimum(np.maximum(tosses, n - (kept <= 0).sum()), (kept > 0).sum())
    return np.asarray(np.linalg.pinv(np.column_stack([np.ones(count), yes_counts - expected]))[0])
