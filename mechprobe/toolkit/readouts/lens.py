"""The logit lens: what the model would say if it stopped at each layer."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import STREAM_SITES, Engine, upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import LoadedModel
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.terms import Points

_ROWS = 512  # states that are unembedded together


class LogitLens(Readout):
    """Each token's log-probability in nats if the model stopped at that layer: `[prompt, layer, token]`.

    Args:
        tokens: Single tokens, as texts or ids.
        **options: Those of `Readout`.
    """

    axes = ("token",)
    pools_layers = True
    _engine: Engine
    _ids: Ints

    def __init__(self, tokens: Sequence[str | int], **options: Any) -> None:
        super().__init__(**options)
        if isinstance(tokens, str) or not len(tokens):
            raise MechprobeError("LogitLens takes a list of tokens, as in [' Paris', ' Rome'].")
        if self.site not in STREAM_SITES:
            raise MechprobeError(f"The lens reads the residual stream, at one of {', '.join(STREAM_SITES)}.")
        self.tokens = to_builtin(tokens)

    def bound(self, model: LoadedModel) -> Self:
        model.require_unembedding()
        bound = copy.copy(self)
        bound._engine = model.engine
        bound._ids = np.array([model.single_token(token) for token in self.tokens])
        bound.labels = [token if isinstance(token, str) else model.token_text(token) for token in self.tokens]
        return bound

    def moved_to(self, model: LoadedModel) -> Self:
        return self.bound(model)

    def width(self, model: LoadedModel) -> int:
        return len(self.tokens)

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        """All layers share one product with the unembedding, which is too large to stay in a cache."""
        states = x.flatten(0, 1)
        unembedding = self._engine.get_unembedding()
        found = []
        for part in states.split(_ROWS):
            state_rows = np.repeat(np.arange(len(part)), len(self._ids))
            found.append(unembedding.create_logits(part).log_probs(state_rows, np.tile(self._ids, len(part))))
        return torch.cat(found).view(len(x), -1, len(self._ids))[:, upload(rows, found[0].device)]
