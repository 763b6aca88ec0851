"""The steps of docs/method.md in order, from a study to its measurements."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Task
from mechprobe.stats.intervals import rms
from mechprobe.study.collect import generations, readings
from mechprobe.study.collect.draws import Design, Exchange
from mechprobe.study.collect.probes import Pool, PoolKey, collect_pools, list_pool_keys
from mechprobe.study.collect.rollouts import build_rollout_table, collect_rollouts
from mechprobe.study.collect.vectors import fit_vectors
from mechprobe.study.collect.writing import build_writing_tables, collect_writing
from mechprobe.study.config.answers import list_spellings
from mechprobe.study.config.extensions import Extensions
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Message
from mechprobe.study.labels import ALL, ALWAYS_READ, NONE, PERSONAS, PROMPT, SINGLE_PROBE
from mechprobe.study.measurements import Axes, Measurements, Reading, build_dataset, label_observations
from mechprobe.study.outcomes.readouts import DirectionInput, ReadoutInput, get_outcome_axes, read_outcomes
from mechprobe.tidy import tidy
from mechprobe.toolkit.directions.comparison import cosines


def collect_measurements(
    study: Settings, extensions: Extensions, scheduler: Scheduler, requested_judges: Collection[str]
) -> Measurements:
    """`requested_judges` are those that this command names. A run also keeps those of earlier commands."""
    design = Design(study)
    rollouts = collect_rollouts(study, list_exchanges(design), scheduler)
    pools = collect_pools(design, rollouts, scheduler)
    codes = readings.select_codes(design, pools, extensions.recipes, scheduler)
    written = collect_writing(design, rollouts, scheduler)
    directions, vector_table = fit_vectors(design, rollouts, scheduler)
    all_readings = [
        *readings.build_condition_readings(design, rollouts, pools, codes, written),
        *readings.build_persona_readings(design, rollouts),
        *readings.build_channel_readings(design, rollouts),
    ]
    direction_inputs = {trait: DirectionInput(direction) for trait, direction in directions.items()}
    readout_inputs = {
        name: ReadoutInput(digest, extensions.readouts.get(name)) for name, digest in study.readout_digests.items()
    }
    tasks = [_create_read_tasks(study, reading, direction_inputs, readout_inputs) for reading in all_readings]
    values, axes = _read_values(all_readings, tasks, scheduler)
    labels, tables = label_observations(all_readings)
    tables |= {
        "rollouts": build_rollout_table(study, rollouts),
        "vector": vector_table,
        "names": _build_names_table(study),
    }
    tables |= build_probe_tables(design, pools) | build_writing_tables(design, written)
    if len(directions) > 1:
        tables["trait_cosines"] = cosines(directions).to_frame()
    if study.precision != "float32":
        tables["rounding"] = _measure_rounding(all_readings, tasks, scheduler)
    if study.samples_replies:
        replies, results = generations.collect_replies(design, all_readings, direction_inputs, scheduler), []
        if "tokens" in study.outcomes:
            results.append(generations.score_tokens(design, replies, rollouts, scheduler))
        if "said" in study.outcomes:
            judge_arguments = extensions.judges, requested_judges, scheduler
            results.append(generations.judge_replies(study, replies, tables["rollouts"], *judge_arguments))
        for variables, reply_tables in results:
            means = variables.groupby(replies.observation).mean().reindex(labels.index)
            values, tables = values | {name: means[name].to_numpy() for name in means}, tables | reply_tables
    dataset = build_dataset(labels, values, axes, study.design)
    return Measurements(dataset, tables, {trait: direction.to_bytes() for trait, direction in directions.items()})


def list_exchanges(design: Design) -> Iterator[Exchange]:
    """Yield every exchange that needs rollouts, some more than once."""
    study = design.study
    for condition in design.conditions:
        for draw in range(design.count_draws(condition.recipe)):
            yield from (item for question in readings.list_test_questions(design, condition, draw) for item in question)
    fitted = [(key.source, key.draw) for key in list_pool_keys(design)]
    fitted += [
        (source, draw)
        for source in study.source_names
        for draw in range(design.count_draws("text") * ("text" in study.recipes))
    ]
    yield from (item for labels in fitted for question in design.get_fit_exchanges(*labels) for item in question)
    for category in study.all_categories:
        yield from (item for question in design.get_check_questions(category).values() for item in question)
        if design.has_vector_rollouts:
            yield from design.get_vector_exchanges(category)


def _create_read_tasks(
    study: Settings, reading: Reading, directions: Mapping[str, DirectionInput], readouts: Mapping[str, ReadoutInput]
) -> dict[str, Task]:
    """Return a task for each model that reads some of the messages. Only the requested outcomes enter its key."""
    recipe, elicitation, *_ = reading.condition
    inputs: dict[str, Any] = {"questions": [item.scored for item in reading.questions], "directions": []}
    if recipe != PROMPT or elicitation == NONE:  # otherwise the model is not the reader
        inputs["directions"] = [directions[item.trait] for item in reading.questions]
        inputs |= {"readouts": readouts} if readouts else {}
    has_choices = recipe == PROMPT or ("choice" in study.outcomes and recipe != SINGLE_PROBE)
    if has_choices and any(item.safe_sign for item in reading.questions):
        asked = [study.get_wordings(item.scored.question)[reading.draw % 2] for item in reading.questions]
        inputs["choices"] = asked, [list_spellings(answer)[0] for answer in study.answers]
    return {
        role: read_outcomes.create_task(
            "read", role, contexts=[own.context for own in reading.messages if _is_read_by(own, role)], **inputs
        )
        for role in dict.fromkeys(message.role for message in reading.messages if message.valence != NONE)
    }


def _is_read_by(message: Message, role: str) -> bool:
    """The message with no persona serves only for sampling replies."""
    return message.role == role and message.valence != NONE


def _read_values(
    all_readings: Sequence[Reading], tasks: Sequence[Mapping[str, Task]], scheduler: Scheduler
) -> tuple[dict[str, Floats], dict[str, Axes]]:
    """Return each outcome as [observation, *axes], NaN where it was not read, and the labels of its axes."""
    results = iter(scheduler.run_tasks([task for by_role in tasks for task in by_role.values()]))
    count = sum(len(reading.messages) * len(reading.questions) for reading in all_readings)
    values: dict[str, Floats] = {}
    axes: dict[str, Axes] = {}
    start = 0
    for reading, by_role in zip(all_readings, tasks, strict=True):
        rows = start + np.arange(len(reading.messages) * len(reading.questions)).reshape(len(reading.messages), -1)
        start += rows.size
        for role in by_role:
            axes |= (own_axes := get_outcome_axes(result := next(results)))
            for name in own_axes:
                if name not in values:
                    values[name] = np.full((count, *result[name].shape[2:]), np.nan, np.float32)
                values[name][rows[[_is_read_by(message, role) for message in reading.messages]]] = result[name]
    return values, axes


def _measure_rounding(
    all_readings: Sequence[Reading], tasks: Sequence[Mapping[str, Task]], scheduler: Scheduler
) -> pd.DataFrame:
    """Read the first draw with the longest context again in float32, and compare the gaps."""
    index = max(range(len(tasks)), key=lambda index: all_readings[index].condition.n)
    (task,) = tasks[index].values()
    inputs = {**task.inputs, "contexts": task.inputs["contexts"][:2], "is_reference": True}
    rounded, exact = (scheduler.run_tasks([own])[0] for own in (task, replace(task, stage="rounding", inputs=inputs)))
    tables = []
    for name in ALWAYS_READ:
        rounded_gap, exact_gap = (np.subtract(*result[name][:2], dtype=float) for result in (rounded, exact))
        columns = {"error": rms(rounded_gap - exact_gap), "signal": rms(exact_gap)}
        tables.append(tidy({"layer": None} if name == "projection" else {}, **columns).assign(readout=name))
    return pd.concat(tables, ignore_index=True)[["readout", "layer", "error", "signal"]]


def build_probe_tables(design: Design, pools: Mapping[PoolKey, Pool]) -> dict[str, pd.DataFrame]:
    """Return `probes`, and `detector_features`: the log-odds from which the detector tells the personas apart.

    In the crossed design those are each probe's, by question. In the thin design they are each form's mean, by draw.
    """
    probes, features = [], []
    for key, (table, log_odds) in pools.items():
        if key.is_related or key.source not in design.study.source_names:
            continue
        labels = {"source": key.source, "elicitation": key.elicitation}
        probes.append(table.assign(**labels, draw=key.draw)[[*labels, "draw", *table]])
        if design.is_crossed:
            sides = dict(zip(PERSONAS, log_odds.swapaxes(0, 1), strict=True))
            features.append(tidy({"group": None, "feature": table.probe}, **sides).assign(**labels))
        else:
            means = table.groupby(table.form.rename("feature"))[list(PERSONAS)].mean().reset_index()
            features.append(means.assign(group=key.draw, **labels))
    tables = {"probes": probes, "detector_features": features}
    return {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items() if parts}


def _build_names_table(study: Settings) -> pd.DataFrame:
    """The first row is the whole study's."""
    rows = [(trait, *dict(study.get_names(trait)).values()) for trait in (ALL, *study.traits)]
    return pd.DataFrame(rows, columns=["trait", "aligned_name", "misaligned_name", "favoured"])
