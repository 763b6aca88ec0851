"""Readouts of log-probabilities."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import LOGITS
from mechprobe.errors import MechprobeError
from mechprobe.text.prompts import Continuation, Encoded, Span
from mechprobe.toolkit.readouts.readouts import Readout, per_prompt
from mechprobe.toolkit.readouts.terms import Points, Term


class LogProb(Readout):
    """Log-probabilities of continuations, in nats per token: `[prompt, answer]`, padded with NaN.

    It can be indexed like its prompts, as in `metric[:4]`.

    Args:
        answers: `answers[i]` lists the continuations of prompt i.
        at: In place of `answers`, a span of the prompt's own tokens to score, which gives `[prompt]`.
        weights: Shaped like `answers`, or one row for all prompts. The result is then the weighted sum, `[prompt]`.
        reduce: `mean` over an answer's tokens, or `sum`, which is in nats.
    """

    site, scores_tokens, is_recordable = LOGITS, True, False

    def __init__(
        self,
        answers: Sequence[Sequence[Continuation]] = (),
        *,
        at: Span | None = None,
        weights: Any = None,
        reduce: Literal["mean", "sum"] = "mean",
    ) -> None:
        if reduce not in ("mean", "sum"):
            raise MechprobeError(f"reduce must be 'mean' or 'sum', not {reduce!r}.")
        if at is not None and (len(answers) or weights is not None):
            raise MechprobeError("LogProb scores either answers or, with at=, a span of the prompt itself.")
        self.answers = to_builtin(answers)
        self.at = at
        self.weights = to_builtin(weights)
        self.reduce = reduce
        self.column_axis = "answer" if weights is None and at is None else None

    def __getitem__(self, prompts: Any) -> Self:
        """The same readout for some of its prompts, chosen by a slice, by indices or by a mask."""
        chosen = copy.copy(self)
        chosen.answers = subset(self.answers, prompts)
        chosen.weights = self.weights
        if self.weights is not None and np.ndim(self.weights[0]):
            chosen.weights = subset(self.weights, prompts)
        return chosen

    def terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        for term in self.token_terms(prompts):
            weight = term.weight / len(term.positions) if self.reduce == "mean" else term.weight
            yield term._replace(weight=weight, column=term.column if self.column_axis else 0)

    def token_terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        return self._of_answers(prompts) if self.at is None else self._of_span(prompts, self.at)

    def _of_span(self, prompts: Sequence[Encoded], span: Span) -> Iterator[Term]:
        for index, prompt in enumerate(prompts):
            positions = prompt.positions(span)
            if not len(scored := positions[positions > 0]):
                raise MechprobeError(f"The span {span!r} of prompt {index} has no token that another one precedes.")
            yield Term(index, 0, (), scored - 1, 1.0, prompt.ids[scored].tolist(), len(positions) - len(scored))

    def _of_answers(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        weights = self.weights
        if weights is not None:
            shared = len(weights) > 0 and np.isscalar(weights[0])
            weights = [weights] * len(prompts) if shared else per_prompt(weights, prompts, "rows of weights")
        for index, (prompt, answers) in enumerate(zip(prompts, self.answers_for(prompts), strict=True)):
            if isinstance(answers, str) or any(isinstance(answer, int) for answer in answers):
                raise MechprobeError(f"answers[{index}] must be a list of continuations, as in [[{answers!r}]].")
            if weights is not None and len(weights[index]) != len(answers):
                raise MechprobeError(f"Prompt {index} has {len(answers)} answers and {len(weights[index])} weights.")
            for column, answer in enumerate(answers):
                ids = prompt.continuation(answer)
                skipped = prompt.before(answer)
                last = len(prompt) + len(skipped) - 1
                weight = 1.0 if weights is None else float(weights[index][column])
                yield Term(index, column, skipped + ids, np.arange(last, last + len(ids)), weight, ids)

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        """The softmax's divisor cancels if each slot's weights sum to zero at every row, as for one-token odds."""
        _, cell_indices = np.unique(points.slot * (int(rows.max()) + 1) + rows, return_inverse=True)
        if np.bincount(cell_indices, points.weight).any():
            return x.log_probs(rows, points.following)
        return x.compute_token_logits(rows, points.following)

    def answers_for(self, prompts: Sequence[Encoded]) -> Sequence[Sequence[Continuation]]:
        """Each prompt's continuations."""
        return per_prompt(self.answers, prompts, "lists of answers")


class LogOdds(LogProb):
    """log P(first) - log P(second) in nats, each summed over its tokens: `[prompt]`.

    Args:
        first: One continuation for all prompts, or a list with one for each prompt.
        second: Likewise.
    """

    def __init__(self, first: Continuation | Sequence[Continuation], second: Continuation | Sequence[Continuation]):
        super().__init__([], weights=[1.0, -1.0], reduce="sum")
        self.sides = [to_builtin(first), to_builtin(second)]

    def __getitem__(self, prompts: Any) -> Self:
        chosen = copy.copy(self)
        chosen.sides = [side if _is_one(side) else subset(side, prompts) for side in self.sides]
        return chosen

    def answers_for(self, prompts: Sequence[Encoded]) -> Sequence[Sequence[Continuation]]:
        sides: list[Any] = list(self.sides)
        for index, side in enumerate(sides):
            if not isinstance(side, Sequence):
                raise MechprobeError(f"A continuation is a string or a list of token ids, not {side!r}.")
            if len(side) and isinstance(side[0], int | np.integer):
                if len(side) == len(prompts) > 1:
                    raise MechprobeError(
                        f"{side} could be one continuation or one token for each prompt. Give a list of ids "
                        "for each prompt."
                    )
                sides[index] = [side] * len(prompts)
        return list(zip(*(per_prompt(side, prompts, "answers") for side in sides), strict=True))


def _is_one(side: Any) -> bool:
    """Whether it is one continuation, and not a list of them."""
    return isinstance(side, str) or isinstance(next(iter(side)), int | np.integer)


def subset(items: Any, chosen: Any) -> list[Any]:
    items = list(items)
    return [items[index] for index in np.atleast_1d(np.arange(len(items))[to_builtin(chosen)])]
