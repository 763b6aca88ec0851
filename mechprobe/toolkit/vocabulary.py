"""`mp.top_tokens`: the tokens that a state or a direction favours most, layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.errors import MechprobeError
from mechprobe.figures.draw import pick
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models.loaded import Layers
from mechprobe.progress import Task
from mechprobe.text.prompts import Prompts
from mechprobe.tidy import tidy
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.readouts import Activations


@dataclass(frozen=True, eq=False, repr=False)
class TopTokens(NotebookDisplay):
    """`ids` and `values` are [prompt, layer, rank]. A direction counts as one prompt."""

    _display_row_count = None

    ids: Tensor
    values: Tensor
    unit: str
    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """One row for each prompt, layer and rank, with the token's `id`, `text` and `value`."""
        return self.table

    def figure(self, prompt: int = 0) -> Figure:
        """One prompt's tokens, as layers against ranks."""
        return figures.top_tokens(pick(self.table, prompt=prompt)[0], unit=self.unit)

    def __repr__(self) -> str:
        last = self.table[(self.table.prompt == 0) & (self.table.layer == self.table.layer.max())]
        return f"TopTokens(by {self.unit}; at layer {last.layer.iloc[0]}: {last.text.tolist()})"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        texts = self.table[self.table.prompt == 0].pivot(index="layer", columns="rank", values="text").map(repr)
        return {"first prompt": texts.reset_index()}


def top_tokens(
    model: Model, of: Prompts | Direction, *, k: int = 5, layers: Layers = None, at: str | int = "last"
) -> TopTokens:
    """Return the tokens that the logit lens favours at each layer, or those whose logits a direction raises most.

    Args:
        model: From `mp.load`.
        of: Prompts, for log-probabilities in nats. Or a direction, which goes through the final norm's gain and the
            unembedding at unit length, without their biases.
        k: How many tokens.
        layers: By default all.
        at: One position of each prompt.
    """
    if not 1 <= k <= model.engine.hooked.cfg.d_vocab:
        raise MechprobeError(f"k must be from 1 to the size of the vocabulary, {model.engine.hooked.cfg.d_vocab:,}.")
    model.require_unembedding()
    chosen = model.layers("resid_post", layers)
    found = []
    if isinstance(of, Direction):
        of = of.check(model)
        states = of.units[None, chosen]
    elif any(len(prompt.positions(at)) != 1 for prompt in model.encode(of)):
        raise MechprobeError(f"top_tokens reads one position, such as 'last' or 3, and {at!r} is not one token.")
    else:
        states = model.read(of, {"states": Activations(layers=chosen, at=at)})["states"]
    with model.engine.activate(), Task("unembedding", states[..., 0].numel()) as task:
        head = model.engine.get_unembedding()
        for rows in states.flatten(0, 1).split(256):
            task.step(len(rows))
            if isinstance(of, Direction):
                norm = head.linearize_norm()
                values = head.multiply_weight((norm.gain * norm.subtract_mean(rows)).float())
            else:
                values = head.create_logits(rows).compute_rows(np.arange(len(rows))).log_softmax(-1)
            found.append(values.float().topk(k))
    values, ids = (torch.cat(side).cpu().view(len(states), len(chosen), k) for side in zip(*found, strict=True))
    table = tidy({"prompt": None, "layer": chosen, "rank": range(1, k + 1)}, id=ids, value=values)
    table.insert(4, "text", table.id.map(cache(model.token_text)))
    return TopTokens(ids, values, "logit" if isinstance(of, Direction) else "log-probability", table)
