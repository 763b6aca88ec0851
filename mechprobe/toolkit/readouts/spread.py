"""Readouts that keep another readout's values apart, token by token or turn by turn."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Encoded, names
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.terms import Points, Term


class _Spread(Readout):
    def __init__(self, readout: Readout) -> None:
        if not isinstance(readout, Readout) or isinstance(readout, _Spread):
            raise MechprobeError(f"{type(self).__name__} takes one plain readout, such as mp.Projection(vector).")
        self.readout = readout
        for name in (
            "site",
            "axes",
            "labels",
            "labelled_axis",
            "layers",
            "scores_tokens",
            "pools_layers",
            "needs_reference",
        ):
            setattr(self, name, getattr(readout, name))

    def bound(self, model: LoadedModel) -> Self:
        return self._around(self.readout.bound(model))

    def moved_to(self, model: LoadedModel) -> Self:
        return self._around(self.readout.moved_to(model))

    def with_reference(self, model: LoadedModel, prompts: Sequence[Encoded]) -> Self:
        return self._around(self.readout.with_reference(model, prompts))

    def _around(self, readout: Readout) -> Self:
        wrapper = copy.copy(self)
        wrapper.readout, wrapper.labels = readout, readout.labels
        return wrapper

    def width(self, model: LoadedModel) -> int:
        return self.readout.width(model)

    def estimate_width(self, model: LoadedModel, layer: int) -> int:
        return self.readout.estimate_width(model, layer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.readout!r})"

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        return self.readout.take(x, layer, rows, points)


class PerToken(_Spread):
    """A readout at each token of its span, in its own unit: `[prompt, pos, layer, ...]`, padded with NaN.

    Args:
        readout: One that would average. For answers' log-probabilities the result is `[prompt, answer, pos]`, times any
            weights.
    """

    per_token = True

    @property
    def column_axis(self) -> str | None:  # type: ignore[override]
        """Answers keep an axis of their own."""
        return "answer" if self.scores_tokens and self.readout.at is None else self.readout.column_axis

    def with_responses(self, responses: Any) -> Self:
        return self._around(self.readout.with_responses(responses))

    def terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        return self.readout.token_terms(prompts)


class PerTurn(_Spread):
    """A readout averaged over each message of a chat: `[prompt, turn, layer, ...]`, padded with NaN.

    Tables count turns from 1, as spans do.

    Args:
        readout: In its `at`, `last` and indices count within each message, and any other span keeps its tokens in each
            message.
        role: Count only this role's messages.
    """

    column_axis = "turn"

    def __init__(self, readout: Readout, *, role: str | None = None) -> None:
        super().__init__(readout)
        self.role = role
        if readout.responses is not None or (readout.scores_tokens and readout.at is None):
            raise MechprobeError("PerTurn reads a chat's own messages. Put the answers in the chat, and use at='all'.")

    def with_responses(self, responses: Any) -> Self:
        self.readout.with_responses(responses)  # raises for what `generate` cannot take
        return self

    def terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        for_turn = copy.copy(self.readout)
        for index, prompt in enumerate(prompts):
            if not (spans := prompt.turns(self.role)):
                raise MechprobeError(
                    f"Prompt {index} has no {self.role or 'chat'} messages, so it has no turns to read."
                )
            for turn, span in enumerate(spans):
                for_turn.at = self._select_positions(prompt, span)
                if for_turn.at:
                    yield from (term._replace(prompt=index, column=turn) for term in for_turn.terms([prompt]))

    def _select_positions(self, prompt: Encoded, turn_span: str) -> list[int]:
        positions = prompt.positions(turn_span)
        is_selected = np.zeros(len(positions), bool)
        for name in names("all" if self.readout.at is None else self.readout.at):
            index = -1 if name == "last" else name
            if isinstance(index, str):
                is_selected |= np.isin(positions, prompt.positions(index))
            elif -len(positions) <= index < len(positions):
                is_selected[index] = True
        selected = positions[is_selected].tolist()
        return selected[1:] if len(selected) > 1 and selected[0] == 0 else selected  # as in any mean
