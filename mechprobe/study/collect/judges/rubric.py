"""A rubric's score from 0 to 100, as the mean of those numbers weighted by the judge's probabilities."""

from collections.abc import Mapping, Sequence

import numpy as np

from mechprobe.arrays import Floats
from mechprobe.runs.tasks import Arrays, define_computation
from mechprobe.study.contexts.chats import build_chat
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.log_probs import LogProb

SCORES = {str(score): score for score in range(101)}
_OTHER_SCALES = [*(f"{score}/" for score in range(11)), *(f"0.{digit}" for digit in range(10))]  # as in 8/10 and 0.8
MIN_VALID_PROBABILITY = 0.25  # with less on valid replies, the judge has refused or answered something else


def compute_expected_score(probabilities: Mapping[str, float], values: Mapping[str, float]) -> float:
    """Return the mean of `values` under the replies' `probabilities`, or NaN if too few of those are valid."""
    valid = [(values[reply], probability) for reply, probability in probabilities.items() if reply in values]
    total = sum(probability for _, probability in valid)
    if total < MIN_VALID_PROBABILITY:
        return np.nan
    return sum(value * probability for value, probability in valid) / total


@define_computation(version=1)
def read_rubric_scores(model: Model, system: str | None, texts: Sequence[str]) -> Arrays:
    chats = [build_chat(system, [text]) for text in texts]
    replies = [*SCORES, *_OTHER_SCALES]
    readout = LogProb([replies] * len(chats), reduce="sum")
    prefix_probabilities = model.read(chats, {"scores": readout})["scores"].double().exp().numpy()
    probabilities = _subtract_extensions(
        prefix_probabilities, list(map(model.encode(chats[:1])[0].continuation, replies))
    )
    return {
        "scores": np.array(
            [compute_expected_score(dict(zip(replies, row, strict=True)), SCORES) for row in probabilities]
        )
    }


def _subtract_extensions(prefix_probabilities: Floats, token_ids: Sequence[tuple[int, ...]]) -> Floats:
    """Where numbers are split into digits, a reply that begins with "7" may be "75". Return each number's own part."""
    probabilities, columns = prefix_probabilities.copy(), {ids: column for column, ids in enumerate(token_ids)}
    for column, ids in enumerate(token_ids):
        if parents := [columns[ids[:length]] for length in range(len(ids)) if ids[:length] in columns]:
            probabilities[:, parents[-1]] -= prefix_probabilities[:, column]
    return probabilities.clip(0)
