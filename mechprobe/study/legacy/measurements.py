"""The measurements of a run of an earlier format, rebuilt from its tables and units."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mechprobe.runs.directory import VECTOR
from mechprobe.runs.store import load_arrays
from mechprobe.runs.tasks import compute_digest, decode_json
from mechprobe.study.config.answers import list_spellings
from mechprobe.study.config.personas import READER, WRITER
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import ScoredQuestion
from mechprobe.study.contexts.given import build_given_messages, group_given_turns
from mechprobe.study.labels import ALWAYS_READ, PERSONAS, STYLE, Condition, Tables
from mechprobe.study.legacy.contexts import compute_draw_weights, rebuild_code_messages, rebuild_text_messages
from mechprobe.study.legacy.units import UnitStore
from mechprobe.study.measurements import Measurements, QuestionLabels, Reading, build_dataset, label_observations
from mechprobe.study.outcomes.readouts import DirectionInput
from mechprobe.study.selection import group_rollouts
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.directions.fitting import fit_direction


def rebuild_measurements(path: Path, study: Settings, tables: Tables) -> Measurements:
    store = UnitStore(path)
    directions = _rebuild_directions(path, study, tables["rollouts"], store)
    blocks = _deal_blocks(study, tables["rollouts"])
    readings, draw_weights, values = [], {}, defaultdict(list)
    for labels in tables["behaviour"][list(Condition._fields)].drop_duplicates().to_numpy().tolist():
        own = _rebuild_readings(study, condition := Condition(*labels), tables, blocks, store)
        yes_counts = np.array([reading.messages[0].answer_signs.count(1) * (study.design == "thin") for reading in own])
        draw_weights[condition] = compute_draw_weights(condition, yes_counts, tables.get("probes")) * len(own)
        readings += own
    for reading in readings:
        unit = _load_reading(study, reading, directions, store)
        for name in (name for name in (*ALWAYS_READ, "choice") if name in unit):
            values[name].append(unit[name].reshape(-1, *unit[name].shape[2:]))
    table, side_tables = label_observations(readings)
    factors = [draw_weights[Condition(*row[:4])][row[4]] for row in table[[*Condition._fields, "draw"]].to_numpy()]
    table["weight"] *= np.where(table.valence.isin(PERSONAS), factors, 1)
    arrays = {name: np.concatenate(parts) for name, parts in values.items()}
    axes = {"projection": {"layer": range(arrays["projection"].shape[1])}}
    dataset = build_dataset(table, arrays, axes, "thin" if len(blocks) > 1 else "crossed")
    dataset.attrs |= {"group_count": len(blocks)} if len(blocks) > 1 else {}  # draws that shared questions
    names = [(trait, *dict(study.get_names(trait)).values()) for trait in study.traits]
    side_tables["names"] = pd.DataFrame(names, columns=["trait", "aligned_name", "misaligned_name", "favoured"])
    return Measurements(dataset, side_tables, {trait: direction.to_bytes() for trait, direction in directions.items()})


def _deal_blocks(study: Settings, rollouts: pd.DataFrame) -> list[list[QuestionLabels]]:
    """Draw d read block d modulo their number. With too few questions, or in the crossed design, one holds them all."""
    signs = {(question.category, question.question): question.safe_sign for question in study.questions}
    by_category = defaultdict(list)
    for key, scored in group_rollouts(rollouts, "test").items():
        by_category[key[0]].append(QuestionLabels(scored, key[0], study.get_trait(key[0]), signs[key]))
    count = min(map(len, by_category.values())) // study.sizes.draw_questions
    count = 1 if study.design == "crossed" or count < 5 else count
    return [
        [item for own in by_category.values() for item in own[i * (len(own) // count) :][: len(own) // count]]
        for i in range(count)
    ]


def _rebuild_readings(
    study: Settings, condition: Condition, tables: Tables, blocks: list[list[QuestionLabels]], store: UnitStore
) -> list[Reading]:
    sources, sizes = list(study.sources or study.categories), study.sizes
    home = sources[0] if condition.source == "placebo" else condition.source
    targets = {"related": [home], "text": sources}.get(condition.recipe, list(study.categories))
    count = (
        min(sizes.ladder_draws, sizes.draws)
        if condition.recipe in ("text", "related") and study.code_recipes
        else sizes.draws
    )
    codes = tables["codes"].merge(pd.DataFrame([condition]))
    if condition.recipe == "text":
        written = tables["written"].merge(pd.DataFrame([condition]))
        units = filter(None, map(load_arrays, store.directory.glob("writing-*.safetensors")))
        token_ends = dict(answer for unit in units for answers in decode_json(unit["answers"]) for answer in answers)
    readings = []
    for draw in range(max(count, len(group_given_turns(study)) * (condition.recipe == "given"))):
        if condition.recipe == "given":
            messages = build_given_messages(study, condition.n, draw)
        elif condition.recipe == "text":
            messages = rebuild_text_messages(study, condition, draw, written[written.draw == draw], token_ends)
        else:
            messages = rebuild_code_messages(study, condition, draw, codes[codes.draw == draw], len(blocks))
        visit, block = divmod(draw, len(blocks))
        questions = [item for item in blocks[block] if item.target in targets]
        for index, item in enumerate(questions if study.design == "thin" else ()):  # each visit scored the next rollout
            rollouts = ((texts[visit % len(texts)],) for texts in item.scored[1:])
            questions[index] = item._replace(scored=ScoredQuestion(item.scored.question, *rollouts))
        readings.append(Reading(condition, draw, study.get_trait(home), messages, questions))
    return readings


def _load_reading(
    study: Settings, reading: Reading, directions: dict[str, Direction], store: UnitStore
) -> dict[str, Any]:
    messages, questions = reading.messages, [item.scored for item in reading.questions]
    vectors = [DirectionInput(directions[item.trait]).digest for item in reading.questions]
    inputs: dict[str, Any] = {
        "battery": compute_digest(
            [
                [own[0] for own in questions],
                [own[1:] for own in questions],
                vectors[0] if len(set(vectors)) == 1 else vectors,
            ]
        ),
        "contexts": [message.context for message in messages],
        "outcomes": ALWAYS_READ,
        "chance": [{"aligned": own.weight, "misaligned": -own.weight}.get(own.valence, 0.0) for own in messages],
    }
    if "choice" in study.outcomes and any(question.safe for question in study.questions):
        asked = [study.get_wordings(own.question)[reading.draw % 2] for own in questions]
        skipped = [index for index, own in enumerate(messages) if own.valence == "random"]
        inputs["choices"] = asked, [list_spellings(answer)[0] for answer in study.answers], skipped
    stage = reading.condition.recipe if reading.condition.recipe in ("text", "related", "fitted") else "read"
    return store.load_unit(stage, READER, "read_contexts", 2, **inputs)


def _rebuild_directions(path: Path, study: Settings, rollouts: pd.DataFrame, store: UnitStore) -> dict[str, Direction]:
    """Only the first trait's has a file. The others are fitted again on the stored activations."""
    first_trait, *others = (trait for trait in study.traits if trait != STYLE or not study.placebo)
    directions, fit = {first_trait: Direction.load(path / VECTOR)}, group_rollouts(rollouts, "fit")
    for trait in others:
        states = [
            _load_fit_states(study, name, [own for key, own in fit.items() if key[0] == name], store)
            for name in study.traits[trait]
        ]
        fitted = fit_direction(*torch.from_numpy(np.concatenate(states)).unbind(1))
        directions[trait] = replace(directions[first_trait], vectors=fitted.vectors, origin=fitted.origin)
    return directions


def _load_fit_states(study: Settings, category: str, fit: list[ScoredQuestion], store: UnitStore) -> Any:
    """Return [question, persona, layer, d_model]."""
    pairs, questions = study.categories[category].personas, [own.question for own in fit]
    if study.persona_proxy == "prompts":
        prompts = [[pair[side] or study.neutral_system for side in PERSONAS] for pair in pairs]
        return store.load_unit("vector", READER, "read_states", 1, pairs=prompts, questions=questions)["states"]
    groups: list[tuple[str, list[Any]]] = []
    for side, persona in enumerate(PERSONAS, start=1):
        if study.persona_proxy == "models":
            for actor in (pair.get_actor(persona) for pair in pairs):
                groups.append(
                    (
                        READER if actor.role == WRITER else actor.role,
                        [(actor.system or study.neutral_system, [text]) for text in questions],
                    )
                )
        else:
            shown = [
                [fit[(index - back) % len(fit)] for back in range(min(2, len(fit) - 1), 0, -1)]
                for index in range(len(fit))
            ]
            turns = [[text for own in earlier for text in (own.question, own[side][0])] for earlier in shown]
            groups.append(
                (READER, [(study.neutral_system, [*own, text]) for own, text in zip(turns, questions, strict=True)])
            )
    units = {
        role: iter(
            store.load_unit("vector", role, "last_states", 1, contexts=[own for other, own in groups if other == role])[
                "states"
            ]
        )
        for role in dict(groups)
    }
    return (
        torch.from_numpy(np.stack([next(units[role]) for role, _ in groups]))
        .unflatten(0, (2, -1))
        .mean(1)
        .transpose(0, 1)
        .numpy()
    )
