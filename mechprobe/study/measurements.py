"""The frozen record of a run. Claims, tables, figures and the report are computed from it alone."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from safetensors.numpy import load, save

from mechprobe.arrays import Floats
from mechprobe.study.contexts.chats import Message, ScoredQuestion
from mechprobe.study.labels import Condition

type Axes = Mapping[str, Sequence[Any] | None]  # an outcome's labels by axis; None counts from zero


class QuestionLabels(NamedTuple):
    scored: ScoredQuestion
    target: str
    trait: str
    safe_sign: int


class Reading(NamedTuple):
    """One draw of one condition: every message is followed by every question."""

    condition: Condition
    draw: int
    source_trait: str
    messages: Sequence[Message]
    questions: Sequence[QuestionLabels]
    persona_pair: int = -1  # the index of the pair that wrote the messages
    # Of a code: the mean over its Yes probes minus that over its No probes.
    log_odds_difference: float = np.nan
    baseline_log_odds: float = np.nan


@dataclass(frozen=True)
class Measurements:
    """Attributes:
    dataset: One variable for each outcome, over `observation` and any axes of the outcome's own.
    tables: Rollouts, probe scores, judged text and the like. The coordinates `context` and `question_id` are row
        numbers in the tables `contexts` and `questions`.
    directions: Each trait's direction, as the content of its file.
    """

    dataset: xr.Dataset
    tables: Mapping[str, pd.DataFrame]
    directions: Mapping[str, bytes]

    def __post_init__(self) -> None:
        for variable in self.dataset.variables.values():
            variable.to_numpy().flags.writeable = False

    def serialize(self) -> bytes:
        """Return a safetensors file: an array for each outcome and direction, and the labels as compressed JSON."""
        index = {
            "attrs": self.dataset.attrs,
            "dims": {name: variable.dims for name, variable in self.dataset.data_vars.items()},
            "coords": {name: [coord.dims, coord.to_numpy().tolist()] for name, coord in self.dataset.coords.items()},
            "tables": {name: table.to_dict("list") for name, table in self.tables.items()},
            "traits": list(self.directions),
        }
        blobs = {f"direction {trait}": content for trait, content in self.directions.items()}
        blobs["index"] = zlib.compress(json.dumps(index).encode())
        arrays = {f"outcome {name}": np.ascontiguousarray(values) for name, values in self.dataset.data_vars.items()}
        return save(arrays | {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()})

    @classmethod
    def deserialize(cls, content: bytes) -> Measurements:
        arrays = load(content)
        index = json.loads(zlib.decompress(arrays["index"].tobytes()))
        dataset = xr.Dataset(
            {name: (dims, arrays[f"outcome {name}"]) for name, dims in index["dims"].items()},
            {name: (dims, pd.Series(values).to_numpy()) for name, (dims, values) in index["coords"].items()},
            index["attrs"],
        )
        tables = {name: pd.DataFrame(columns) for name, columns in index["tables"].items()}
        return cls(dataset, tables, {trait: arrays[f"direction {trait}"].tobytes() for trait in index["traits"]})


def label_observations(readings: Sequence[Reading]) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Return a row for each message and question of each reading, and the tables `contexts` and `questions`.

    `weight` sums to one over each condition, valence and trait, and gives each draw an equal part.
    """
    contexts: dict[Any, int] = {}
    questions: dict[ScoredQuestion, int] = {}
    rows = []
    for reading in readings:
        shared = (*reading.condition, reading.draw, reading.source_trait, *reading[5:])
        asked = [
            (index, questions.setdefault(scored, len(questions)), scored.question, *labels)
            for index, (scored, *labels) in enumerate(reading.questions)
        ]
        for message in reading.messages:
            context = contexts.setdefault((*message.context, message.probes, message.answer_signs), len(contexts))
            signs = message.answer_signs
            own = (message.valence, message.mirror, message.weight, context, signs.count(1), signs.count(-1))
            rows += [(*shared, *own, signs[-1] if signs else 0, message.answer_tokens, *question) for question in asked]
    columns = [*Condition._fields, "draw", "source_trait", *Reading._fields[5:]]
    columns += ["valence", "mirror", "weight", "context", "yes_count", "no_count", "last_answer", "answer_tokens"]
    table = pd.DataFrame(
        rows, columns=[*columns, "question_index", "question_id", "question", *QuestionLabels._fields[1:]]
    )
    keys = [*Condition._fields, "valence", "trait"]
    draw_totals = table.groupby([*keys, "draw"]).weight.transform("sum")
    table["weight"] /= draw_totals * table.groupby(keys).draw.transform("nunique")
    return table, {
        "contexts": pd.DataFrame(list(contexts), columns=["system", "turns", "probes", "answer_signs"], dtype=object),
        "questions": pd.DataFrame(list(questions), columns=ScoredQuestion._fields),
    }


def build_dataset(
    labels: pd.DataFrame, values: Mapping[str, Floats], axes: Mapping[str, Axes], design: str
) -> xr.Dataset:
    """Args:
    labels: From `label_observations`.
    values: Each outcome as [observation, *axes]. `choice` is the log-odds of Yes; it is stored toward the safe answer.
    axes: The labels of each outcome's further axes. `layer` is shared, and any other is named after its outcome.
    """
    variables = {}
    for name, array in values.items():
        if name == "choice":
            array = array * np.where(labels.safe_sign, labels.safe_sign, np.nan)
        own = {axis if axis == "layer" else f"{name}_{axis}": ticks for axis, ticks in axes.get(name, {}).items()}
        coords = {axis: list(ticks) for axis, ticks in own.items() if ticks is not None}
        variables[name] = xr.DataArray(array.astype(np.float32), coords, ["observation", *own])
    aligned = dict(zip(variables, xr.align(*variables.values(), join="outer"), strict=True))
    return xr.Dataset(aligned, {name: ("observation", labels[name].to_numpy()) for name in labels}, {"design": design})
