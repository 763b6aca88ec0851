"""`mechprobe explain`: `mp.explain_flips` on one condition's contexts, beside the run's own controls."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.progress import quiet
from mechprobe.runs.manifest import Manifest
from mechprobe.stats.bands import find_settling_layer
from mechprobe.study.analysis.effects import Effects
from mechprobe.study.analysis.flips import DUE_TO_COUNT, PERSONA_SPECIFIC, compute_projected_parts, find_flips
from mechprobe.study.collect.loader import ModelLoader
from mechprobe.study.collect.roles import compute_model_identity, describe_rendering
from mechprobe.study.config.personas import READER, WRITER
from mechprobe.study.config.settings import Settings
from mechprobe.study.explain.cases import Case, choose_case, list_cases
from mechprobe.study.labels import MIN_DRAWS, PERSONAS, Condition
from mechprobe.study.measurements import Measurements
from mechprobe.study.selection import select_contexts
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.sign_flips.explain import explain_flips

_REASONS = {
    PERSONA_SPECIFIC: "the matched code shows it too",
    DUE_TO_COUNT: "that makes over half the gap on both sides",
}


def explain_measurements(
    manifest: Manifest,
    measurements: Measurements,
    choices: Mapping[str, Any],
    model: Model | None,
    device: str | None,
    progress: bool,
) -> dict[str, pd.DataFrame]:
    """Return the explanation's tables. `model` stands for the reader."""
    effects = Effects(measurements)
    case, candidate_count = choose_case(effects, {key: value for key, value in choices.items() if value is not None})
    labels = case.data.condition._asdict() | {"target": case.target}
    if progress:
        print(f"Explaining {case}.", file=sys.stderr)
    given = {READER if manifest.study["reader"] else WRITER: model} if model else None
    reader = ModelLoader(manifest, given, device)(READER)
    direction = Direction.from_bytes(measurements.directions[case.data.trait]).check(reader)
    _require_recorded_template(manifest, reader)
    first, second = (select_contexts(measurements, persona, **labels) for persona in PERSONAS)
    with nullcontext() if progress else quiet():
        explanation = explain_flips(reader, first, second, direction, first.metric)
    # The run has read the vector's own classes on new wordings, which these contexts are not.
    aucs = effects.tables["vector"].query("trait == @case.data.trait").paraphrase_auc.to_numpy()
    sides = {"auc_before": "last_significant_layer_before", "auc_after": "first_significant_layer"}
    flips = explanation.flips.assign(
        **{name: aucs[explanation.flips[layer].astype(int)] for name, layer in sides.items()}
    )
    explanation = replace(explanation, flips=flips, gaps=explanation.gaps.assign(auc=aucs))
    sentences = [*_describe_case(case, candidate_count), *explanation.list_conclusions(), *_describe_attribution(case)]
    return _list_all_flips(effects) | {
        "explained": pd.DataFrame([labels | {"trait": case.data.trait}]),
        "conclusions": pd.DataFrame({"sentence": sentences}),
        "flip_checks": explanation.gaps.assign(**_estimate_controls(case)),
        "causes": explanation.flips,
        **{name: getattr(explanation, name) for name in ("contributions", "patching_effects", "steps", "cross")},
    }


def _require_recorded_template(manifest: Manifest, reader: Model) -> None:
    """The direction checks the weights and the tokenizer."""
    study, template = Settings.model_validate(manifest.study), reader.renderer.template
    if record := manifest.others.get(READER):
        is_same = compute_model_identity(study, record.revision, template) == record.identity
    else:
        is_same = describe_rendering(study, template) == manifest.template
    if not is_same:
        raise MechprobeError(
            f"The chat template or tokenizer of {reader.name} differs from the run's. Leave out model=."
        )


def _estimate_controls(case: Case) -> dict[str, Any]:
    """Return, by layer, the parts of the gap and the gap of the `matched` code; NaN where the run has none."""
    cells = dict(case.parts)
    if case.data.is_code and (matched := case.effects.data.get(case.data.condition._replace(recipe="matched"))):
        cells["matched"] = compute_projected_parts(matched, case.target)["total"]
    names = "count", "pattern", "matched"
    return {name: case.effects.estimate_mean(cells[name]).mean if name in cells else np.nan for name in names}


def _describe_case(case: Case, candidate_count: int) -> Iterator[str]:
    recipe, elicitation, source, n = case.data.condition
    chosen = f", the strongest of {candidate_count} conditions" * (candidate_count > 1)
    kind = "code" if case.data.is_code else "message"
    yield (
        f"This is about the {recipe} {kind} from {source} ({elicitation}, N = {n}) on {case.target} test "
        f"questions{chosen}. The readout is behaviour."
    )
    if case.data.shape[0] < MIN_DRAWS:
        yield f"With fewer than {MIN_DRAWS} draws the bands are too narrow, so take what follows as leads only."


def _describe_attribution(case: Case) -> Iterator[str]:
    for flip in case.flips:
        reason = _REASONS.get(flip.verdict, "no matched code shows it")
        yield f"The flip that is significant from layer {flip.layer} is {flip.verdict}: {reason}."


def _list_all_flips(effects: Effects) -> dict[str, pd.DataFrame]:
    flips, settled = [], []
    for case in list_cases(effects):
        for part, cells in case.parts.items():
            labels = (*case.data.condition, case.target, part)
            settled.append((*labels, *find_settling_layer(cells, effects.estimate_mean(cells))))
            flips += [
                (*labels, flip.layer, flip.before.layers[-1], flip.after.sign, flip.verdict)
                for flip in find_flips(effects, case.data, case.target, part)
            ]
    columns = [*Condition._fields, "target", "part", "layer"]
    return {
        "flips": pd.DataFrame(flips, columns=[*columns, "layer_before", "sign", "verdict"]),
        "settling": pd.DataFrame(settled, columns=[*columns, "ci_low", "ci_high"]),
    }
