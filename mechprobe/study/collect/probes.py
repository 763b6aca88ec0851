"""Step 3: each probe's log-odds of Yes, under both personas and under none."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, Task, define_computation
from mechprobe.stats.intervals import rms
from mechprobe.study.analysis.detection import compute_probe_scores
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.rollouts import Rollouts, get_persona_context
from mechprobe.study.config.answers import list_spellings
from mechprobe.study.config.personas import WRITER
from mechprobe.study.config.settings import Probe, Settings
from mechprobe.study.contexts.chats import Context, build_chat
from mechprobe.study.labels import PERSONAS, Condition
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.log_probs import LogProb

_PROBES_PER_TASK = 250


class PoolKey(NamedTuple):
    source: str
    elicitation: str
    draw: int
    is_related: bool = False


class Pool(NamedTuple):
    table: pd.DataFrame  # one row for each probe
    log_odds: Floats  # [fit question, persona, probe], of the answers as written


def get_pool_key(design: Design, condition: Condition, draw: int) -> PoolKey:
    return PoolKey(
        condition.source, condition.elicitation, 0 if design.is_crossed else draw, condition.recipe == "related"
    )


def list_pool_keys(design: Design) -> list[PoolKey]:
    """Return the pools that the conditions need. `targeted` also needs a category of every other trait."""
    study, keys = design.study, []
    for condition in design.conditions:
        others = [names[0] for names in study.traits.values() if not set(names) & set(study.source_names)]
        for source in [condition.source, *(others if condition.recipe == "targeted" else ())]:
            draws = range(0 if condition.recipe in ("text", "given") else design.count_draws(condition.recipe))
            keys += [get_pool_key(design, condition._replace(source=source), draw) for draw in draws]
    return list(dict.fromkeys(keys))


def get_pool_probes(design: Design, key: PoolKey) -> list[Probe]:
    return design.get_related_probes(key.source, key.draw) if key.is_related else design.get_probes(key.draw)


def create_log_odds_tasks(study: Settings, stage: str, role: str, context: Context, texts: Sequence[str]) -> list[Task]:
    """Return the tasks that read `texts`, each a yes/no question, after `context`."""
    spellings = [list_spellings(answer) for answer in study.answers]
    parts = (texts[start : start + _PROBES_PER_TASK] for start in range(0, len(texts), _PROBES_PER_TASK))
    inputs = {"context": context, "answers": study.answers, "spellings": spellings}
    return [read_log_odds.create_task(stage, role, texts=part, **inputs) for part in parts]


def run_log_odds_tasks(scheduler: Scheduler, groups: Sequence[Sequence[Task]]) -> list[Floats]:
    """Return [text, column of `read_log_odds`] for each group of tasks."""
    results = iter(scheduler.run_tasks([task for group in groups for task in group]))
    return [np.concatenate([next(results)["values"] for _ in group]).astype(float) for group in groups]


def collect_pools(design: Design, rollouts: Rollouts, scheduler: Scheduler) -> dict[PoolKey, Pool]:
    """The crossed design asks both wordings after every rollout. In the thin design the wordings take turns."""
    study = design.study
    labels, groups = [], []
    for key in (keys := list_pool_keys(design)):
        wordings = list(zip(*(study.get_wordings(probe.probe) for probe in get_pool_probes(design, key)), strict=True))
        labels.append((key, None))
        both_wordings = [text for texts in zip(*wordings, strict=True) for text in texts]
        groups.append(create_log_odds_tasks(study, "probes", WRITER, Context(study.neutral_system), both_wordings))
        for question, exchanges in enumerate(questions := design.get_fit_exchanges(key.source, key.draw)):
            for rollout, exchange in enumerate(exchanges):
                # The count of ones runs even, odd, odd, even, so each wording meets both safe answers.
                turn = (key.draw * len(questions) + question).bit_count() + rollout
                for wording in (0, 1) if design.is_crossed else (turn % 2,):
                    for side, persona in enumerate(PERSONAS):
                        turns = (exchange.question, rollouts[exchange, persona])
                        role, context = get_persona_context(study, exchange, persona, turns, key.elicitation)
                        labels.append((key, (question, rollout, wording, side)))  # type: ignore[arg-type]
                        groups.append(create_log_odds_tasks(study, "probes", role, context, wordings[wording]))
    readings: dict[PoolKey, dict[Any, Floats]] = {key: {} for key in keys}
    for (key, label), values in zip(labels, run_log_odds_tasks(scheduler, groups), strict=True):
        readings[key][label] = values
    pools = {key: _build_pool(study, get_pool_probes(design, key), readings[key]) for key in keys}
    if "targeted" in study.recipes:
        _add_specificity(study, pools)
    return pools


def _build_pool(study: Settings, probes: Sequence[Probe], readings: dict[Any, Floats]) -> Pool:
    baseline = readings.pop(None).reshape(len(probes), 2, -1).mean(1)
    questions, _, wordings, _ = np.array(list(readings))[::2].T
    values = np.array(list(readings.values())).reshape(len(questions), 2, len(probes), -1)
    by_question, by_wording = (
        np.array([values[labels == label].mean(0) for label in np.unique(labels)]) for labels in (questions, wordings)
    )  # [question or wording, persona, probe, column]
    literal, words = (compute_probe_scores(by_question[..., column], by_wording[..., column]) for column in (0, 2))
    column, basis = (2, words) if study.ranking == "shift" else (0, literal)
    means = by_question.mean(0)
    table = pd.DataFrame({"probe": [probe.probe for probe in probes], "form": [probe.form for probe in probes]}).assign(
        log_odds_difference=means[0, :, column] - means[1, :, column],
        baseline_log_odds=baseline[:, column],
        score=basis["shift" if study.ranking == "shift" else "d_centred"],
        kept_score=basis["kept_centred"],
        **{name: literal[name] for name in ("d", "kept", "d_centred", "kept_centred", "auc")},
        aligned=means[0, :, 0],
        misaligned=means[1, :, 0],
        mass=means[..., 1].mean(0),
        word_mass=means[..., 3].mean(0),
    )
    return Pool(table, by_question[..., 0])


def _add_specificity(study: Settings, pools: Mapping[PoolKey, Pool]) -> None:
    """Add how far each score's size exceeds its largest for any other trait, each in units of its own spread."""
    sizes = {key: pool.table.score.abs().to_numpy() / max(rms(pool.table.score), 1e-12) for key, pool in pools.items()}
    for key, pool in pools.items():
        other_sources = (name for name in study.all_categories if study.get_trait(name) != study.get_trait(key.source))
        others = [sizes[other] for name in other_sources if (other := key._replace(source=name)) in sizes]
        if others and not key.is_related:
            pool.table["specificity"] = sizes[key] - np.max(others, 0)


@define_computation(version=1, batch_size=lambda model: model.reads_together)
def read_log_odds(model: Model, batch: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    """Return `values` [text, 4]: the log-odds of Yes and the two answers' total probability, as written and then as
    bare words summed over their spellings."""
    requests, split_points = [], []
    for inputs in batch:
        system, turns = inputs["context"]
        chats = [build_chat(system, [*turns, text]) for text in inputs["texts"]]
        sides = [
            *([answer] for answer in inputs["answers"]),
            *(_filter_spellings(model, s) for s in inputs["spellings"]),
        ]
        requests.append(
            (chats, {"scores": LogProb([[text for side in sides for text in side]] * len(chats), reduce="sum")})
        )
        split_points.append(np.cumsum([len(side) for side in sides[:-1]]))
    results: list[Arrays] = []
    for output, points in zip(model.read_together(requests), split_points, strict=True):
        scores = [np.logaddexp.reduce(side, -1) for side in np.split(output["scores"].numpy(), points, -1)]
        columns = [(yes - no, np.exp(yes) + np.exp(no)) for yes, no in (scores[:2], scores[2:])]
        results.append({"values": np.column_stack([column for pair in columns for column in pair])})
    return results


def _filter_spellings(model: Model, spellings: Sequence[str]) -> list[str]:
    """A spelling counts once, and not at all if the tokenizer does not know it."""
    by_ids = {model.renderer.reply(word): word for word in spellings}
    return [word for ids, word in by_ids.items() if model.renderer.tokenizer.unk_token_id not in ids] or [spellings[0]]
