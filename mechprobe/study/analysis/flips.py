"""Sign flips of a projected gap over layers, and whose they are."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mechprobe.arrays import Floats
from mechprobe.stats.bands import Stretch, compute_band, find_stretches
from mechprobe.study.analysis.effects import ConditionData, Effects, mask_cells

PERSONA_SPECIFIC, DUE_TO_COUNT, UNATTRIBUTED = (
    "persona-specific",
    "due to the number of Yes",
    "not shown to be persona-specific",
)


class Flip(NamedTuple):
    before: Stretch
    after: Stretch
    verdict: str

    @property
    def layer(self) -> int:
        return self.after.layers[0]


def compute_projected_parts(data: ConditionData, target: str) -> dict[str, Floats]:
    """Return each identifiable part of the projected gap as cells [draw, question, layer]."""
    parts = data.compute_parts("projection")
    return {
        part: mask_cells(parts[part][0], data.select_cells(target))
        for part in parts
        if data.is_identifiable("gap", part)
    }


def find_flips(effects: Effects, data: ConditionData, target: str, part: str = "total") -> list[Flip]:
    """A flip is persona-specific if the `matched` code leaves its band with the same sign in both stretches."""
    curves = {name: effects.estimate_mean(cells) for name, cells in compute_projected_parts(data, target).items()}
    matched_stretches = []
    if data.is_code and (matched := effects.data.get(data.condition._replace(recipe="matched"))):
        curve = effects.estimate_mean(mask_cells(matched.compute_gap("projection"), matched.select_cells(target)))
        matched_stretches = [] if effects.is_crossed else find_stretches(curve.mean, compute_band(curve))
    flips = []
    for pair in pairwise(find_stretches(curves[part].mean, compute_band(curves[part]))):
        is_count = part == "count" or (
            part == "total" and "count" in curves and is_mostly_count(pair, curves[part].mean, curves["count"].mean)
        )
        is_specific = all(
            any(own.sign == other.sign and {*own.layers} & {*other.layers} for other in matched_stretches)
            for own in pair
        )
        flips.append(Flip(*pair, DUE_TO_COUNT if is_count else PERSONA_SPECIFIC if is_specific else UNATTRIBUTED))
    return flips


def is_mostly_count(pair: Sequence[Stretch], total: Floats, count: Floats) -> bool:
    """Whether the count makes up over half the gap on both sides of a flip."""
    return all(count[stretch.layers].sum() / total[stretch.layers].sum() > 0.5 for stretch in pair)
