"""A layer by strength sweep of steering: where a direction causes a behaviour, and what that costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.arrays import Bools, Ints, to_builtin
from mechprobe.engine import Edit, select_rows, to_cpu, upload
from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.stats.intervals import rms, summarise
from mechprobe.text.prompts import Encoded, Prompt, Span, names_first_token
from mechprobe.tidy import Axes, tidy
from mechprobe.toolkit.directions.direction import Direction, require_direction
from mechprobe.toolkit.interventions.branches import Baseline, EditAt, iterate_groups_by_memory
from mechprobe.toolkit.interventions.gradients import require_one_number
from mechprobe.toolkit.interventions.grid import Grid, align_span
from mechprobe.toolkit.interventions.steering import select_steering_sites
from mechprobe.toolkit.interventions.sweep import Part, Sweep, run_sweep
from mechprobe.toolkit.readouts.distributions import KLDivergence
from mechprobe.toolkit.readouts.labels import Groups, select_groups
from mechprobe.toolkit.readouts.log_probs import LogProb
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.request import resolve

type Examples = tuple[Sequence[Prompt], Readout]  # prompts, and a readout with one number for each


@dataclass(frozen=True, eq=False, repr=False)
class SteeringSweep(NotebookDisplay):
    """`values` has each prompt's `effect` on the behaviour, its `cost` in nats per answer token, and any mean `kl`.

    Direction 0 is the real one and the others are random. Fit prompts cover the whole grid; test prompts
    cover only the chosen layer and strength.
    """

    values: pd.DataFrame
    layer: int
    strength: float

    def to_frame(self) -> pd.DataFrame:
        """One row for each prompt, layer, strength and direction."""
        return self.values

    def summary(self, *, groups: tuple[Groups, Groups] = (None, None)) -> pd.DataFrame:
        """The real direction's effect with its interval over prompts, its cost, and the random ones' effects.

        `groups` has a label for each fit prompt, and then one for each test prompt.
        """
        if not isinstance(groups, tuple | list) or len(groups) != 2 or isinstance(groups[0], str | int):
            raise MechprobeError(f"groups must be two lists of labels, for fit and test prompts; got {groups!r:.80}.")
        return _summarise_cells(self.values, dict(zip(("fit", "test"), groups, strict=True)))

    def heatmap(self) -> Figure:
        """Layers against strengths on the fit prompts, beside the random directions and the cost."""
        return figures.steering(self.summary())

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"summary": self.summary()}

    def __repr__(self) -> str:
        test = self.summary().query("split == 'test'").iloc[0]
        cost = f"cost {test.cost:.3g}, " if pd.notna(test.cost) else ""
        fit = self.values.query("layer == @self.layer and strength == @self.strength")
        divergence = f"; KL divergence {fit.kl.max():.3g}" if "kl" in fit else ""
        return (
            f"SteeringSweep(layer {self.layer}, strength {self.strength:g}: on test prompts {test.effect:+.3g} "
            f"[{test.ci_low:.3g}, {test.ci_high:.3g}], {cost}random directions ±{test.random:.3g}{divergence})"
        )


def steering_sweep(
    model: LoadedModel,
    direction: Direction,
    *,
    fit: Examples,
    test: Examples,
    mode: Literal["add", "ablate"] = "add",
    layers: Layers = None,
    strengths: Sequence[float] | None = None,
    controls: int = 3,
    max_cost: float = 0.5,
    max_kl: float | None = None,
    kl_prompts: Sequence[Prompt] | None = None,
    at: Span = "all",
) -> SteeringSweep:
    """Choose where and how strongly to steer on some prompts, and report the effect on others.

    Args:
        model: From `mp.load`.
        direction: The direction to steer along.
        fit: Prompts and a readout of behaviour, on which the choice is made.
        test: Likewise, for the chosen layer and strength.
        mode: `add` picks the cell that moves behaviour furthest in the sign of its strength, beyond the random
            directions' root mean square. `ablate` removes each layer's vector at every site, and picks the layer that
            lowers behaviour most.
        layers: The candidates; by default all.
        strengths: With `add`, multiples of the vector; by default ±1 and ±2.
        controls: How many random directions are read beside the real one.
        max_cost: With `add`, by how many nats per token the answers' log-probability may fall.
        max_kl: The largest mean `KLDivergence` on `kl_prompts` that is allowed, in nats.
        kl_prompts: Prompts on which nothing is meant to change; by default the fit prompts.
        at: The span that is steered.
    """
    direction = require_direction(direction, "steering_sweep").check(model)
    if mode not in ("add", "ablate"):
        raise MechprobeError(f"mode must be 'add' or 'ablate', not {mode!r}.")
    strengths = to_builtin(((-2, -1, 1, 2) if mode == "add" else (1,)) if strengths is None else strengths)
    if controls < 1 or not isinstance(strengths, list) or not strengths:
        raise MechprobeError("A steering sweep needs at least one strength and one random control.")
    if not (max_kl is None or (isinstance(max_kl, int | float) and max_kl >= 0)):
        raise MechprobeError(f"max_kl must be a number of nats, at least 0; got {max_kl!r}.")
    directions = [direction, *map(direction.random, range(controls))]
    chosen, run = model.layers(direction.site, layers), partial(_run_cells, model, mode, at)
    # An ablated random direction does not depend on the layer, so the grid needs none.
    values = _measure_behaviour(model, fit, partial(run, directions[: None if mode == "add" else 1], chosen, strengths))
    table = _summarise_cells(values := values.assign(split="fit"), {})
    if max_kl is not None or kl_prompts is not None:
        prompts = model.encode(fit[0] if kl_prompts is None else kl_prompts)
        divergences = run(directions[:1], chosen, strengths, prompts, {"kl": KLDivergence()}).summary("kl")
        divergences = divergences[["layer", "strength"]].assign(kl=divergences.effect)
        values, table = values.merge(divergences), table.merge(divergences)
        if max_kl is not None and (table := table[table.kl <= max_kl]).empty:
            raise MechprobeError(f"The smallest KL divergence is {divergences.kl.min():.3g}, above max_kl={max_kl}.")
    if mode == "add" and (table := table[~(table.cost > max_cost)]).empty:
        raise MechprobeError(f"Every cell costs more than {max_cost} nats per token. Try smaller strengths.")
    merit = np.sign(table.strength) * table.effect - table.random if mode == "add" else -table.effect
    best = table.iloc[int(merit.argmax())]
    layer, strength = int(best.layer), float(best.strength)
    held_out = _measure_behaviour(model, test, partial(run, directions, [layer], [strength])).assign(split="test")
    return SteeringSweep(pd.concat([values, held_out], ignore_index=True), layer, strength)


def _measure_behaviour(model: LoadedModel, examples: Examples, run_cells: partial[Sweep]) -> pd.DataFrame:
    if not isinstance(examples, tuple | list) or len(examples) != 2:
        raise MechprobeError(f"fit and test are each a pair of prompts and a readout; got {examples!r:.80}.")
    prompts, behaviour = model.encode(examples[0]), examples[1]
    require_one_number(model, resolve(model, prompts, {"effect": behaviour})["effect"])
    readouts = {}
    if isinstance(behaviour, LogProb) and behaviour.at is None:
        readouts["cost"] = LogProb(behaviour.answers_for(prompts))
    sweep = run_cells(prompts, {"effect": behaviour, **readouts})
    effects = sweep.effects("effect").reshape(len(prompts), *sweep.grid.shape)
    costs = -sweep.effects("cost").nanmean(-1) if readouts else effects * torch.nan
    return tidy({"prompt": None, **sweep.grid.axes}, effect=effects.float(), cost=costs.float())


def _run_cells(
    model: LoadedModel,
    mode: str,
    at: Span,
    directions: Sequence[Direction],
    layers: list[int],
    strengths: Sequence[float],
    prompts: list[Encoded],
    readouts: Mapping[str, Readout],
) -> Sweep:
    """Return a sweep over [layer, strength, direction]."""
    resolved, alignment = resolve(model, prompts, readouts, reference=model), align_span(prompts, prompts, at)
    vectors = torch.stack([own.vectors if mode == "add" else own.units for own in directions], 1).repeat(
        1, len(strengths), 1
    )
    factors = to_cpu(strengths, torch.float32).repeat_interleave(len(directions))[:, None]
    site = directions[0].site
    ablated_sites = select_steering_sites(model, "all", None) if mode == "ablate" else {}
    for index, prompt in enumerate(prompts if ablated_sites else ()):
        if len(prompt) > 1 and not names_first_token(at, prompt):
            alignment.target[index] = alignment.source[index] = np.setdiff1d(alignment.target[index], 0)
    axes: Axes = {"layer": layers, "strength": list(strengths), "direction": range(len(directions))}
    grid = Grid(site, layers, [alignment], np.ones((len(layers), len(factors)), bool), axes)

    def apply_vector(source_layer: int, x: Tensor, layer: int, pieces: Ints) -> Tensor:
        vector, factor = (select_rows(upload(own, x.device), pieces) for own in (vectors[source_layer], factors))
        return x + factor * vector if mode == "add" else x - factor * (x * vector).sum(-1, keepdim=True) * vector

    def create_part(group: range) -> Part:
        selected = {name: reading.select(group) for name, reading in resolved.items()}
        entry_sites = {"resid_pre": [0], "attn_out": [0], "mlp_out": [0]} if ablated_sites else {site: layers}
        base = Baseline(model, prompts[group.start : group.stop], [], selected, entry_sites, first=group.start)
        positions = {sequence: alignment.locate_nodes(base, sequence)[0] for sequence in base.paths}
        cells = [
            {sequence: EditAt(own, (piece,)) for sequence, own in positions.items()} for piece in range(len(factors))
        ]

        def steer_layer(step: list[int], chosen: Bools) -> dict[str, Tensor]:
            sites = ablated_sites or {site: step}
            return base.branch(
                [Edit(name, own, partial(apply_vector, step[0]), 1) for name, own in sites.items()], cells
            )

        return Part(base, steer_layer)

    return run_sweep("steering", grid, resolved, map(create_part, iterate_groups_by_memory(model, [prompts], resolved)))


def _summarise_cells(values: pd.DataFrame, groups: Mapping[str, Groups]) -> pd.DataFrame:
    rows = []
    for (split, layer, strength), cell in values.groupby(["split", "layer", "strength"]):
        real = cell[cell.direction == 0]
        controls = cell[cell.direction > 0].groupby("direction").effect.mean()
        estimate = summarise(real.effect, groups=select_groups(groups.get(split), None, None))
        row = {"split": split, "layer": layer, "strength": strength} | estimate.row() | {"cost": real.cost.mean()}
        row |= {"random": float(rms(controls)) if len(controls) else np.nan}
        rows.append(row | ({"kl": real.kl.mean()} if "kl" in real else {}))
    return pd.DataFrame(rows)
