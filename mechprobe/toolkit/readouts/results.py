"""Named tensors that know their axes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.arrays import Ints
from mechprobe.errors import MechprobeError
from mechprobe.figures.draw import pick
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.figures.readings import Coloured
from mechprobe.stats.intervals import Estimate, summarise
from mechprobe.text.pieces import decode_pieces
from mechprobe.tidy import Axes, tidy
from mechprobe.toolkit.readouts.labels import Groups, select_groups
from mechprobe.toolkit.readouts.request import TokensRead

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Results(Mapping[str, Tensor], NotebookDisplay):
    """Float32 tensors on the CPU, by readout name, with prompts along the first axis."""

    tensors: Mapping[str, Tensor]
    axes: Mapping[str, Axes]
    path: str  # "packed", "cached" or "plain"
    tokens: int  # how many went through the model
    tokens_read: Mapping[str, TokensRead] = field(default_factory=dict, kw_only=True)  # of per-token readouts
    groups: list[Any] | None = field(default=None, kw_only=True)  # of a run's contexts, which are not independent
    labels: pd.DataFrame | None = field(default=None, kw_only=True)  # a row for each prompt
    decode: Callable[..., list[str]] = field(default=partial(decode_pieces, None), kw_only=True)

    def __post_init__(self) -> None:
        """Label the tensors that `figures.layers` and `summarise` take with their layers."""
        taken = {
            "readout",
            "value",
            *("index", "text") * bool(self.tokens_read),
            *self.tensors,
            *(axis for own in self.axes.values() for axis in own),
        }
        if self.labels is not None and (clashes := taken & set(self.labels)):
            raise MechprobeError(f"The column {min(clashes)!r} of labels= is also an axis or a readout. Rename it.")
        for name, values in self.tensors.items():
            if list(self.axes[name]) in (["prompt", "layer"], ["prompt", "patch_layer"]):
                vars(values)["layer_indices"] = list([*self.axes[name].values()][1] or ())

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def texts(self, name: str) -> list[Any]:
        """The text of each token of a `PerToken` readout, as lists `[prompt][pos]` or `[prompt][answer][pos]`."""

        def decode_rows(ids: Ints, positions: Ints) -> list[Any]:
            if ids.ndim > 1:
                return [decode_rows(*row) for row in zip(ids, positions, strict=True) if row[0].max() >= 0]
            return self.decode(ids[ids >= 0].tolist(), starts_sequence=positions[0] == 0)

        return decode_rows(*self._tokens_of(name))

    def to_frame(self) -> pd.DataFrame:
        """A tidy table: `readout`, a column for each axis, and `value`. Per-token rows also have `index` and `text`."""
        frames = [self._frame(name).assign(readout=name) for name in self]
        frame = pd.concat(frames, ignore_index=True)
        axes = [column for column in frame if column not in ("readout", "value")]
        whole = {axis: "Int64" for axis in axes if frame[axis].hasnans and any(_counts(f, axis) for f in frames)}
        frame = frame[["readout", *axes, "value"]].astype(whole)
        return frame if self.labels is None else frame.join(self.labels, "prompt")

    def to_xarray(self) -> "xr.Dataset":
        """A variable for each readout, with `labels` as coordinates of `prompt`. NaN fills what a readout lacks."""
        import xarray as xr

        variables = {}
        for name, values, axes in self._list_variables():
            coords = {
                axis: list(range(size) if own is None else own)
                for (axis, own), size in zip(axes.items(), values.shape, strict=True)
            }
            variables[name] = xr.DataArray(values.numpy(), coords, list(axes))
        labels = {} if self.labels is None else {name: ("prompt", own.to_numpy()) for name, own in self.labels.items()}
        try:
            return xr.Dataset(dict(zip(variables, xr.align(*variables.values(), join="outer"), strict=True)), labels)
        except ValueError as error:
            raise MechprobeError(f"The readouts' names and labels do not fit in one dataset: {error}") from None

    def _list_variables(self) -> Iterator[tuple[str, Tensor, Axes]]:
        return ((name, values, self.axes[name]) for name, values in self.items())

    def summary(self, name: str, *, groups: Groups = None) -> pd.DataFrame:
        """Means over the prompts that have a value, with 95% intervals.

        `groups` is a column of `labels`, or a label for each prompt. The interval is then over the groups' means.
        """
        return tidy(dict(list(self.axes[name].items())[1:]), **self._estimate_mean(self[name], groups).columns())

    def figure(self, name: str, *, groups: Groups = None, **where: object) -> Figure:
        """Means with intervals, against layers, turns or tokens. Fix further axes by keyword, as in `layer=20`."""
        return figures.curves(pick(self.summary(name, groups=groups), **where)[0].drop(columns=list(where)), unit=name)

    def heatmap(self, name: str, **where: Any) -> Figure:
        """One prompt's `PerToken` values, as tokens against layers. It is the first unless you give `prompt=`."""
        return figures.tokens(self._one_prompt(name, where), unit=name)

    def coloured(self, name: str, **where: object) -> Coloured:
        """One prompt's text coloured by a `PerToken` value, for a notebook. The layer is by default the last."""
        layers = self.axes[name].get("layer")
        return Coloured.of(self._one_prompt(name, ({"layer": layers[-1]} if layers else {}) | where), unit=name)

    def __repr__(self) -> str:
        shapes = "; ".join(
            f"{name}: [{', '.join(f'{axis}={n}' for axis, n in zip(self.axes[name], values.shape, strict=True))}]"
            for name, values in self.items()
        )
        return f"{type(self).__name__}({shapes}; {self.tokens:,} tokens on the {self.path} path)"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {name: self.summary(name) for name in self if self[name][0].numel() <= 10_000}

    def _estimate_mean(self, values: Tensor, groups: Groups) -> Estimate:
        return summarise(values, skip_nan=True, groups=select_groups(groups, self.labels, self.groups))

    def _tokens_of(self, name: str) -> TokensRead:
        if name not in self.tokens_read:
            raise MechprobeError(f"{name!r} has no value for each token. Read it as mp.PerToken(...).")
        return self.tokens_read[name]

    def _frame(self, name: str) -> pd.DataFrame:
        frame = tidy(self.axes[name], value=self[name])
        if name in self.tokens_read:
            read = self.tokens_read[name]
            place = tuple(frame[axis] for axis in ("prompt", "answer", "pos") if axis in frame)
            texts = np.full(read.ids.shape, None, object)
            for row in np.ndindex(read.ids.shape[:-1]):
                is_token = read.ids[row] >= 0
                starts_sequence = read.positions[row][0] == 0
                texts[row][is_token] = self.decode(read.ids[row][is_token].tolist(), starts_sequence=starts_sequence)
            frame = frame.assign(index=read.positions[place], text=texts[place])
            return frame[frame["index"] >= 0]
        return frame

    def _one_prompt(self, name: str, where: dict[str, object]) -> pd.DataFrame:
        self._tokens_of(name)
        where = {axis: 0 for axis in ("prompt", "answer") if axis in self.axes[name]} | where
        return pick(self._frame(name), **where)[0].drop(columns=list(where))


def _counts(frame: pd.DataFrame, axis: object) -> bool:
    return axis in frame and frame[axis].dtype.kind == "i"
