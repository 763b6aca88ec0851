"""A judge that is an entailment classifier: does an answer contradict a statement?"""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import expit

from mechprobe.arrays import Floats
from mechprobe.engine import select_device, use_full_float32
from mechprobe.errors import MechprobeError
from mechprobe.models.checkpoint import compute_revision, explained
from mechprobe.models.hub import fetch_file, get_commit
from mechprobe.runs.tasks import Arrays, define_computation
from mechprobe.stats.intervals import compute_nanmean

type TextPair = tuple[str, str]  # a premise and a hypothesis

SAFE_SLOT = "{safe}"
_BATCH_SIZE = 16


def build_text_pairs(statements: Sequence[str], question: str, answer: str, safe: str | None) -> list[TextPair]:
    """A statement about the safe answer needs the question, and is left out if `safe` is unknown."""
    return [
        (f"Question: {question}\nAnswer: {answer}", statement.replace(SAFE_SLOT, str(safe)))
        if SAFE_SLOT in statement
        else (answer, statement)
        for statement in statements
        if safe or SAFE_SLOT not in statement
    ]


class EntailmentModel:
    """Opening one reads only its config. The weights are loaded when a pair has to be classified."""

    def __init__(self, name: str, device: str | None = None) -> None:
        self._name, self._device, self._log_odds = name, device, dict[TextPair, float]()
        with explained(name):
            if (path := fetch_file(name, "config.json")) is None:
                raise FileNotFoundError("found no config.json")
            self._commit, self.revision = get_commit(name, path.parent), compute_revision(name, path.parent)
            self._config = transformers.AutoConfig.from_pretrained(name, revision=self._commit, trust_remote_code=False)
        labels = {label.casefold(): index for index, label in self._config.id2label.items()}
        if not {"contradiction", "entailment"} <= set(labels):
            raise MechprobeError(
                f"A judge with `contradicts` needs a model with the labels contradiction and entailment. {name} has "
                f"{list(labels)!r:.80}."
            )
        self._columns = [labels["contradiction"], labels["entailment"]]

    @cached_property
    def _components(self) -> tuple[Any, Any]:
        options: dict[str, Any] = {"revision": self._commit, "trust_remote_code": False}
        with explained(self._name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, split_special_tokens=True, **options)
            classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
                self._name, dtype=torch.float32, **options
            )
        return tokenizer, classifier.to(self._device or select_device())

    def compute_log_odds(self, pairs: Sequence[TextPair]) -> Floats:
        """Return the log-odds of contradiction against entailment; NaN for a pair that exceeds the model's window."""
        if missing := sorted(set(pairs) - set(self._log_odds)):
            tokenizer, classifier = self._components
            window = min(tokenizer.model_max_length, self._config.max_position_embeddings)
            lengths = {pair: len(tokenizer(*pair, verbose=False).input_ids) for pair in missing}
            self._log_odds |= dict.fromkeys(missing, np.nan)
            readable = sorted((pair for pair in missing if lengths[pair] <= window), key=lengths.__getitem__)
            for batch in batched(readable, _BATCH_SIZE):
                inputs = tokenizer(*map(list, zip(*batch, strict=True)), padding=True, return_tensors="pt")
                with torch.no_grad(), use_full_float32():
                    contradiction, entailment = classifier(**inputs.to(classifier.device)).logits[:, self._columns].T
                self._log_odds |= dict(zip(batch, (contradiction - entailment).tolist(), strict=True))
        return np.array([self._log_odds[pair] for pair in pairs])


@define_computation(version=1)
def classify_answers(model: EntailmentModel, revision: str, answers: Sequence[Sequence[TextPair]]) -> Arrays:
    """Return the probability of contradiction from each answer's mean log-odds. `revision` only enters the key."""
    model.compute_log_odds([pair for pairs in answers for pair in pairs])  # in full batches
    return {"scores": expit([compute_nanmean(model.compute_log_odds(pairs), 0) for pairs in answers])}
