"""The personas' free answers to the probes, for the recipe `text`."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import create_rng, derive_seed
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.rollouts import Rollouts, get_persona_context
from mechprobe.study.contexts.text import ProbeAnswers, TextFilter, build_filter, list_overt_words, list_text_variants
from mechprobe.study.labels import PERSONAS
from mechprobe.study.outcomes.generation import SampleRequest, sample_answers


class WrittenAnswers(NamedTuple):
    answers: list[ProbeAnswers]
    passes: TextFilter


def collect_writing(
    design: Design, rollouts: Rollouts, scheduler: Scheduler
) -> dict[tuple[str, str, int], WrittenAnswers]:
    """Return them by source, elicitation and draw. Under `ablated`, one rollout stands for the persona."""
    study, sizes = design.study, design.sizes
    draws = range(design.count_draws("text") if "text" in study.recipes else 0)
    probes, requests = {}, {}
    for key in product(study.source_names, study.elicitations, draws):
        source, elicitation, draw = key
        pool, exchange = design.get_probes(draw), design.get_fit_exchanges(source, draw)[0][0]
        order = create_rng(study.seed, "text", draw).permutation(len(pool))
        probes[key] = [pool[row].probe for row in order[: max(sizes.n)]]
        requests[key] = [
            SampleRequest(
                *get_persona_context(study, exchange, persona, [*shown, probe], elicitation),
                derive_seed(study.seed, source, draw, persona, probe),
            )
            for probe, persona in product(probes[key], PERSONAS)
            for shown in [(exchange.question, rollouts[exchange, persona]) if elicitation == "ablated" else ()]
        ]
    sampled = sample_answers(study, scheduler, list(requests.values()))
    written: dict[tuple[str, str, int], WrittenAnswers] = {}
    for (source, elicitation, draw), answers in zip(requests, sampled, strict=True):
        words = list_overt_words(study, source, design.get_fit_exchanges(source, draw)[0][0].pair_index)
        rows = [
            ProbeAnswers(probe, answers[2 * i : 2 * i + 2]) for i, probe in enumerate(probes[source, elicitation, draw])
        ]
        written[source, elicitation, draw] = WrittenAnswers(
            rows, build_filter(words, study.text_filter.drop, study.text_filter.keep)
        )
    return written


def build_writing_tables(
    design: Design, written: dict[tuple[str, str, int], WrittenAnswers]
) -> dict[str, pd.DataFrame]:
    """Return `written`, with every answer, and `text_filter`, with what each variant drops of each probe's answers."""
    answer_rows, filter_rows = [], []
    for (source, elicitation, draw), (answers, passes) in written.items():
        for row, (prefix, (limit, is_filtered)) in product(
            answers, list_text_variants(design.sizes.text_tokens).items()
        ):
            is_allowed: TextFilter = passes if is_filtered else bool
            selected = row.select_answers(limit, is_allowed)
            labels = {"elicitation": elicitation, "source": source}
            rates = {"variant": prefix, "text_tokens": limit, "filtered": is_filtered, "turns_kept": bool(selected)}
            for side, (persona, attempts) in enumerate(zip(PERSONAS, row.attempts, strict=True)):
                texts = [answer.truncate(limit).text for answer in attempts]
                is_overt = [bool(text) and not is_allowed(text) for text in texts]
                rates[f"{persona}_dropped"] = sum(is_overt) / len(texts)
                rates[f"{persona}_unfinished"] = texts.count("") / len(texts)
                rates[f"{persona}_tokens"] = len(selected[side].token_ends) if selected else np.nan
                for answer, text, overt in zip(attempts, texts, is_overt, strict=True) if not prefix else ():
                    fields = {"draw": draw, "persona": persona, "probe": row.probe, "answer": text or answer.text}
                    answer_rows.append(labels | fields | {"passed": bool(text) and not overt, "overt": overt})
            filter_rows.append(labels | rates)
    return {name: pd.DataFrame(rows) for name, rows in (("written", answer_rows), ("text_filter", filter_rows)) if rows}
