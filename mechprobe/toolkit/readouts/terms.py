"""Where a readout reads: its terms, and those as one point for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mechprobe.arrays import Ints


class Term(NamedTuple):
    """Adds `weight` times the value at each position of prompt + continuation to one cell of the result."""

    prompt: int
    column: int
    continuation: tuple[int, ...]
    positions: Ints
    weight: float
    scored: Sequence[int] = ()  # for a log-probability, the token that follows each position
    first_index: int = 0  # in a per-token result, that of the first position
    data: Any = None  # whatever else `take` needs to know of this prompt


@dataclass(frozen=True)
class Points:
    """A readout's terms, one entry for each token read."""

    prompt: Ints
    slot: Ints  # the row of the flat result that it adds to
    sequence: Ints
    position: Ints
    weight: NDArray[np.float64]
    following: Ints  # the next token, for log-probabilities
    data: NDArray[np.object_]

    @classmethod
    def from_terms(cls, terms: Sequence[Term], slots: Ints, sequences: Sequence[int] | Ints) -> Points:
        """`slots` has an entry for each token, and `sequences` one for each term."""
        sizes = [len(term.positions) for term in terms]
        following = [token for term in terms for token in term.scored]
        return cls(
            prompt=np.repeat([term.prompt for term in terms], sizes).astype(int),
            slot=slots,
            sequence=np.repeat(sequences, sizes).astype(int),
            position=np.concatenate([np.arange(0), *(term.positions for term in terms)]),
            weight=np.repeat([term.weight for term in terms], sizes),
            following=np.array(following) if following else np.zeros(sum(sizes), int),
            data=np.fromiter((term.data for term in terms), object, len(terms)).repeat(sizes),
        )

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, index: Any) -> Points:
        return Points(*(column[index] for column in vars(self).values()))
