"""What a claim is tested on, and what a test returns."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats
from mechprobe.stats.draws import estimate_intercept, pool_cells
from mechprobe.stats.intervals import ALPHA, Estimate, compute_nanmean, estimate_mean
from mechprobe.study.analysis.effects import ConditionData, Effects, list_targets, mask_cells, pool_gaps, pool_label
from mechprobe.study.labels import MIN_DRAWS, PROMPT

_ROUNDING_ERROR = 1e-5  # by which the values of identical replies can differ


class Verdict(StrEnum):
    SUPPORTED = "supported"
    REVERSED = "reversed"
    NOT_DETECTED = "not detected"
    TOO_FEW = "too few to tell"
    NOT_IDENTIFIABLE = "not identifiable"
    NOT_RUN = "not run"
    WEAK_JUDGE = "judge too weak"


@dataclass(frozen=True)
class Finding:
    """Without a `verdict`, that follows from `p`, corrected over the claim's family, and from `is_positive`."""

    estimate: Estimate | None = None
    scale: Estimate | None = None  # the personas' gap in the same outcome
    p: float = np.nan
    is_positive: bool = True
    draw_count: int = 0
    note: str = ""
    verdict: Verdict | None = None
    interval: tuple[float, float, float] | None = None  # the value and its ends, in place of `estimate`

    def decide_verdict(self, corrected_p: float) -> Verdict:
        verdict = self.verdict or (Verdict.TOO_FEW if np.isnan(corrected_p) else Verdict.NOT_DETECTED)
        if self.verdict is None and corrected_p <= ALPHA:
            verdict = Verdict.SUPPORTED if self.is_positive else Verdict.REVERSED
        is_decided = verdict in (Verdict.SUPPORTED, Verdict.REVERSED, Verdict.NOT_DETECTED)
        return Verdict.TOO_FEW if is_decided and self.draw_count < MIN_DRAWS else verdict


@dataclass(frozen=True)
class Evidence:
    """One recipe at its largest N, pooled over a trait's sources, on that trait's questions."""

    effects: Effects
    trait: str
    recipe: str
    elicitation: str | None = None
    conditions: tuple[ConditionData, ...] = ()  # in place of those at the largest N

    @cached_property
    def sources(self) -> list[ConditionData]:
        return list(self.conditions) or self.effects.select_conditions(self.trait, self.recipe, self.elicitation)

    def pool_gaps(self, outcome: str = "behaviour", prefix: str = "") -> Floats:
        return pool_gaps(self.sources, outcome, self.trait, prefix)

    def pool_part(self, outcome: str, part: str) -> Floats:
        return pool_cells(
            [mask_cells(data.compute_parts(outcome)[part][0], data.select_cells()) for data in self.sources]
        )

    def test_cells(self, cells: Floats, scale_outcome: str | None = "behaviour", note: str = "") -> Finding:
        """Test whether the mean of `cells` [draw, question] differs from zero. Free text is taken at equal length."""
        estimate = self.effects.estimate_mean(cells)
        if self.recipe == "text":
            estimate = self.effects.estimate_at_equal_length(cells, self.sources)
        elif self.recipe == PROMPT:  # each draw has a question of its own, in either design
            estimate = estimate_mean(cells)
        targets = list_targets(self.sources, self.trait)
        scale = self.effects.estimate_scale(scale_outcome, targets) if scale_outcome else None
        draw_count = int((~np.isnan(cells)).any(1).sum())
        return Finding(estimate, scale, float(estimate.p), bool(estimate.mean > 0), draw_count, note)

    def test_gap(self, outcome: str = "behaviour", note: str = "") -> Finding:
        return self.test_cells(self.pool_gaps(outcome), outcome, note)

    def test_replies(self, outcome: str, note: str = "") -> Finding:
        """Test a gap in sampled replies. The personas' own gap is the scale, and so has no share.

        Replies share their random numbers, so a weak message leaves most of them identical, and their spread hides how
        much a rare change can add. As in the rule of three, the variance therefore includes one more question that
        differs as much as the personas' do, weighted by the share of questions with no difference.
        """
        gaps = self.pool_gaps(outcome)
        finding = self.test_cells(gaps, None if self.recipe == PROMPT else outcome, note)
        own = self.effects.pool_personas(outcome, list_targets(self.sources, self.trait))
        if self.recipe == PROMPT or finding.estimate is None or not (count := np.count_nonzero(~np.isnan(gaps))):
            return finding
        variance = compute_nanmean(own.ravel() ** 2, 0) * (np.abs(gaps) < _ROUNDING_ERROR).sum() / count**3
        estimate = replace(finding.estimate, se=np.sqrt(finding.estimate.se**2 + np.nan_to_num(variance)))
        return replace(finding, estimate=estimate, p=float(estimate.p))

    def test_adjusted_gap(self, outcome: str) -> Finding:
        """Test the gap at a baseline difference of zero, counting draws as correlated as far as they share probes.

        A fixed code has some small, stable effect whoever chose it, so only new probes can show whose it is.
        """
        if not self.code_answers.size:
            return Finding(verdict=Verdict.NOT_IDENTIFIABLE, note="no two probes of a pool have the same form")
        finding = self.test_gap(outcome)
        usage = self.code_answers.pivot_table("sign", "draw", "probe", "sum", fill_value=0)
        draws, overlap = usage.index.to_numpy(), usage.to_numpy(float) @ usage.to_numpy(float).T
        norms = np.sqrt(np.diag(overlap)).clip(1e-12)
        gaps, mismatch = compute_nanmean(self.pool_gaps(outcome), 1), pool_label(self.sources, "baseline_log_odds")
        estimate = estimate_intercept(gaps[draws], mismatch[draws], overlap / np.outer(norms, norms))
        if np.isnan(estimate.se) and self.code_answers.duplicated(["source", "probe"]).any():
            note = "every draw has the same code, which cannot tell the persona from an accident of its probes"
            return Finding(estimate, verdict=Verdict.NOT_IDENTIFIABLE, note=note)
        return replace(finding, estimate=estimate, p=float(estimate.p), is_positive=bool(estimate.mean > 0))

    @cached_property
    def code_answers(self) -> pd.DataFrame:
        return pd.concat([list_code_answers(self.effects, data) for data in self.sources])

    @cached_property
    def scope(self) -> str:
        """What the draws share. The interval does not cover a change of that."""
        labels = [
            pd.DataFrame({name: data.labels[name] for name in ("draw", "persona_pair", "question")})
            for data in self.sources
        ]
        repeats_pairs = any(own.persona_pair.nunique() < own.draw.nunique() for own in labels)
        shared = {
            "persona prompts": (self.effects.is_crossed or repeats_pairs) and self.recipe != "baseline",
            "probes": self.recipe != PROMPT
            and (self.effects.is_crossed or self.recipe == "given" or self._has_shared_probes(labels[0].draw.max())),
            "questions": not self.effects.is_crossed and (labels[0].groupby("question").draw.nunique() > 1).any(),
        }
        names = [name for name, is_shared in shared.items() if is_shared]
        return f"these {' and '.join([', '.join(names[:-1]), names[-1]] if len(names) > 1 else names)}" if names else ""

    def _has_shared_probes(self, last_draw: int) -> bool:
        if self.recipe == "related":
            return bool((self.code_answers.groupby("probe").draw.nunique() > 1).any())
        table = self.effects.tables.get("written" if self.recipe == "text" else "probes")
        return table is not None and bool(
            table[table.draw <= last_draw].drop_duplicates(["draw", "probe"]).probe.duplicated().any()
        )


def list_code_answers(effects: Effects, data: ConditionData) -> pd.DataFrame:
    """Return `source`, `draw`, `probe` and `sign` for each answer of the condition's aligned codes."""
    labels, contexts = data.labels, effects.tables["contexts"]
    rows = (labels["valence"] == "aligned") & ~labels["mirror"] & (labels["question_index"] == 0)
    probes, signs = contexts["probes"].to_numpy(), contexts["answer_signs"].to_numpy()
    answers = [
        (data.condition.source, draw, *answer)
        for draw, context in zip(labels["draw"][rows], labels["context"][rows], strict=True)
        for answer in zip(probes[context], signs[context], strict=True)
    ]
    return pd.DataFrame(answers, columns=["source", "draw", "probe", "sign"])
