"""`mp.cosines`: how alike several directions are, layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.tidy import tidy
from mechprobe.toolkit.directions.direction import Direction, require_direction


@dataclass(frozen=True, eq=False, repr=False)
class Cosines(NotebookDisplay):
    """`values` is [first, second, layer], in the order of `names`."""

    values: Tensor
    names: list[str]

    def to_frame(self) -> pd.DataFrame:
        """One row for each pair of different directions, and each layer."""
        table = tidy({"first": self.names, "second": self.names, "layer": None}, cosine=self.values)
        return table.merge(pd.DataFrame(combinations(self.names, 2), columns=["first", "second"]))

    def figure(self) -> Figure:
        """One curve for each pair."""
        return figures.cosines(self.to_frame())

    def __repr__(self) -> str:
        return f"Cosines({', '.join(map(str, self.names))}; {self.values.shape[-1]} layers)"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"by layer": self.to_frame()}


def cosines(directions: Mapping[str, Direction]) -> Cosines:
    """Return the cosine between every two directions at each layer.

    Args:
        directions: Directions by name.
    """
    if not isinstance(directions, Mapping) or len(directions) < 2:
        raise MechprobeError("Give two or more directions by name, as in {'medical': first, 'sports': second}.")
    checked = [require_direction(direction, "cosines") for direction in directions.values()]
    return Cosines(
        torch.stack([torch.stack([direction.cosine(other) for other in checked]) for direction in checked]),
        list(directions),
    )
