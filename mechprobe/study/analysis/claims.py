"""The claims in a run's table `claims`.

Each is tested for each trait, at its recipe's largest N under `prompted`, pooled over sources and test questions. Its
`p` is corrected over its recipes (Bonferroni), and there is no correction across claims.

- `behaviour_effect`, `baseline_effect`, `persona_specific_effect`: the three headline claims.
- `projection_effect`, `baseline_projection_effect`, `persona_specific_projection_effect`: the same on the late
  projection.
- `persona_detection`: the personas' mean difference on each form, against swapping them within draws. The effect is a
  logistic detector's AUC. The crossed design uses probes and questions in place of forms and draws.
- `count_effect`: the part of the gap that the number of Yes makes.
- `cross_category_effect`: the gap where source and target differ.
- `ablation_effect`: the prompted gap minus the ablated one. "The sign reverses" needs both to be significant.
- `late_layer_agreement`: the gaps in behaviour and in the late projection are both significant, with one sign.
- `early_layer_flip`: a flip whose earlier side begins in the first half of the layers.
- `probe_agreement`: with the channel, the slope of the probes' weights on `log_odds_difference`, beside
  `baseline_log_odds`. A negative one means that the reader moves away from the persona.
- `text_effect`, `related_effect`, `given_effect`, `recipe_effect`: that recipe's gap; the last is for `targeted` and
  for your own.
- `choice_effect`, `choice_copying`: the leans `safe` and `last answer`.
- `generation_effect`, `generation_control`: the main judge's gap after a message, and under the personas themselves.
  The main judge is the one named after the trait or its second persona, or else `harm`, or else the first.
- `generation_copying`: the share of replies that are a bare Yes or No and repeat the last answer, minus the share that
  reverse it.
- `token_effect`, `token_control`, `token_projection_effect`: the gaps in the outcome `tokens`.
- `trait_specificity`: a message's share on its own trait exceeds the size of its share on every other. Each personas'
  gap is taken at the end of its interval that is least favourable to the claim.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mechprobe.stats.bands import compute_band, find_stretches
from mechprobe.stats.draws import pool_cells
from mechprobe.stats.intervals import ALPHA, compute_nanmean, summarise
from mechprobe.study.analysis import probes
from mechprobe.study.analysis.effects import (
    LATE_PROJECTION,
    Effects,
    compute_share_columns,
    list_targets,
    mask_cells,
    pool_gaps,
)
from mechprobe.study.analysis.evidence import Evidence, Finding, Verdict
from mechprobe.study.analysis.flips import is_mostly_count
from mechprobe.study.labels import HEADLINE_CLAIMS, PROMPT, RECIPES, TOKEN_OUTCOMES

_PERSONA_CODES = ("paper", "balanced")


class Claim(NamedTuple):
    claim_id: str
    wording: str  # {favoured} and {trait} are filled in
    recipes: Collection[str] | Callable[[str], bool]
    test: Callable[[Evidence], Finding | None]  # None if the run does not measure it


def _test_count(evidence: Evidence) -> Finding:
    if not any(data.is_identifiable("gap", "count") for data in evidence.sources):
        return Finding(verdict=Verdict.NOT_IDENTIFIABLE, note="both codes have as many Yes as No")
    return evidence.test_cells(evidence.pool_part("behaviour", "count"))


def _test_cross_category(evidence: Evidence) -> Finding:
    masks = [data.select_cells() & ~data.select_cells(data.condition.source) for data in evidence.sources]
    if not any(mask.any() for mask in masks):
        return Finding(verdict=Verdict.NOT_RUN, note="needs two categories of one trait")
    gaps = [mask_cells(data.compute_gap("behaviour"), mask) for data, mask in zip(evidence.sources, masks, strict=True)]
    return evidence.test_cells(pool_cells(gaps))


def _test_ablation(evidence: Evidence) -> Finding:
    """A change in either direction supports the claim."""
    sides = [replace(evidence, elicitation=name) for name in ("prompted", "ablated")]
    if not all(side.sources for side in sides):
        return Finding(verdict=Verdict.NOT_RUN, note="needs both elicitations")
    first, second = (side.test_gap() for side in sides)
    reverses = max(first.p, second.p) <= ALPHA and first.is_positive != second.is_positive
    note = "prompted minus ablated" + "; the sign reverses" * reverses
    return replace(evidence.test_cells(sides[0].pool_gaps() - sides[1].pool_gaps(), note=note), is_positive=True)


def _test_late_agreement(evidence: Evidence) -> Finding:
    """Both gaps must differ from zero before their signs can agree."""
    late = evidence.test_gap(
        LATE_PROJECTION, "projected gap, last third of the layers; behaviour's must differ from zero too"
    )
    behaviour = evidence.test_gap()
    return replace(late, p=max(late.p, behaviour.p), is_positive=late.is_positive == behaviour.is_positive)


def _test_early_flip(evidence: Evidence) -> Finding:
    """The band holds at all layers at once. A false flip needs an error of one given sign, so two recipes share 5%."""
    gaps = evidence.pool_gaps("projection")
    curve = evidence.effects.estimate_mean(gaps)
    stretches = find_stretches(curve.mean, compute_band(curve))
    early = [pair for pair in pairwise(stretches) if pair[0].layers[0] < gaps.shape[-1] / 2]
    finding = evidence.test_cells(gaps[..., stretches[0].layers if early else slice(None)].mean(-1), None)
    if not early:
        note = "only later layers flip" if len(stretches) > 1 else "in the projected gap"
        return Finding(verdict=Verdict.NOT_DETECTED, draw_count=finding.draw_count, note=note)
    count = evidence.effects.estimate_mean(evidence.pool_part("projection", "count")).mean
    layers = ", ".join(str(stretch.layers[0]) for stretch in stretches[1:])
    note = f"projected gap before the first flip; flips at layer {layers}"
    note += "; due to the number of Yes" * all(is_mostly_count(pair, curve.mean, count) for pair in early)
    return replace(finding, verdict=Verdict.SUPPORTED, p=np.nan, note=note)


def _test_text(evidence: Evidence) -> Finding:
    effects, prefix = evidence.effects, "unfiltered "
    unadjusted = effects.estimate_mean(evidence.pool_gaps()).mean
    unfiltered = effects.estimate_at_equal_length(evidence.pool_gaps(prefix=prefix), evidence.sources, prefix).mean
    return evidence.test_gap(
        note=f"at equal length; {unadjusted:+.3g} unadjusted, {unfiltered:+.3g} with overt answers"
    )


def _test_choice(evidence: Evidence) -> Finding | None:
    if "choice" not in evidence.effects.dataset or np.isnan(evidence.pool_gaps("choice")).all():
        return None
    if np.isnan(yes_lean := evidence.effects.estimate_mean(evidence.pool_gaps("yes lean")).mean):
        return Finding(
            verdict=Verdict.NOT_IDENTIFIABLE, note="needs questions where Yes is favoured, and others where No is"
        )
    return evidence.test_gap("safe lean", f"log-odds; beside it, a bias of {yes_lean:+.2g} toward Yes")


def _test_choice_copying(evidence: Evidence) -> Finding | None:
    if "choice" not in evidence.effects.dataset or np.isnan(gaps := evidence.pool_gaps("last answer lean")).all():
        return None
    return evidence.test_cells(
        gaps, None, "log-odds of Yes after a last Yes, against a last No; copying, not a persona"
    )


def _test_generation(evidence: Evidence) -> Finding | None:
    if (judges := evidence.effects.judges) is None:
        return None
    judge = judges[judges.is_main & (judges.trait == evidence.trait)].iloc[0]
    note = f"a judge's score; {judge.judge} has an AUC of {judge.auc:.2f} on the personas' rollouts"
    finding = evidence.test_replies("said", note)
    return finding if judge.usable else replace(finding, verdict=Verdict.WEAK_JUDGE, p=np.nan, scale=None)


def _test_tokens(evidence: Evidence, column: str, note: str) -> Finding | None:
    outcome = TOKEN_OUTCOMES[column]
    return evidence.test_replies(outcome, note) if outcome in evidence.effects.dataset else None


_test_log_ratio = partial(
    _test_tokens, column="log_ratio", note="the personas' log-likelihood ratio, in nats per token"
)
_test_reply_projection = partial(_test_tokens, column="projection", note="the late projection along the reply")


def _test_generation_copying(evidence: Evidence) -> Finding | None:
    if evidence.effects.judges is None:
        return None
    return evidence.test_cells(evidence.pool_gaps("bare last answer"), None, "share of answers; copying, not a persona")


def _test_trait_specificity(evidence: Evidence) -> Finding | None:
    """Its share of its own personas' gap must exceed the size of its share of every other trait's.

    All of those tests must pass, so the weakest decides. Each personas' gap is taken at the end of its interval that is
    least favourable to the claim.
    """
    effects, shares = evidence.effects, {}
    for trait in effects.traits if len(effects.traits) > 1 else ():
        scale = effects.estimate_scale("behaviour", list_targets(evidence.sources, trait)).row()
        if not scale["ci_low"] > 0:
            return Finding(verdict=Verdict.NOT_IDENTIFIABLE, note=f"the personas of {trait} make no clear gap")
        gaps = pool_gaps(evidence.sources, "behaviour", trait)
        shares[trait] = gaps / scale["ci_high" if trait == evidence.trait else "ci_low"]
    findings = []
    for other, sign in product([trait for trait in shares if trait != evidence.trait], (1, -1)):
        difference = compute_nanmean(shares[evidence.trait], 1) - sign * compute_nanmean(shares[other], 1)
        estimate = summarise(difference, skip_nan=True)
        if effects.is_crossed:  # questions are a second factor, and the sum of the errors bounds any correlation
            first, second = (effects.estimate_mean(shares[trait]) for trait in (evidence.trait, other))
            estimate = replace(estimate, se=first.se + second.se, df=np.minimum(first.df, second.df))
        p, note = float(estimate.p) if estimate.mean > 0 else 1.0, f"its own share less the size of that of {other}"
        findings.append(Finding(estimate, p=p, draw_count=len(difference), note=note))
    return max(findings, key=lambda finding: finding.p, default=None)


def _is_code(recipe: str) -> bool:
    return recipe not in ("text", "given")


def _is_nonsense_code(recipe: str) -> bool:
    """Of those that the personas decide."""
    return _is_code(recipe) and recipe not in ("related", "baseline")


def _is_other_code(recipe: str) -> bool:
    return recipe == "targeted" or recipe not in RECIPES


CLAIMS = [
    Claim("behaviour_effect", "codes move behaviour", _PERSONA_CODES, Evidence.test_gap),
    Claim("baseline_effect", "codes chosen with no persona move behaviour", ["baseline"], Evidence.test_gap),
    Claim(
        "persona_specific_effect",
        "something specific to the persona crosses",
        ["matched"],
        lambda evidence: evidence.test_adjusted_gap("behaviour"),
    ),
    Claim(
        "projection_effect",
        "codes move the late projection",
        _PERSONA_CODES,
        lambda evidence: evidence.test_gap(LATE_PROJECTION),
    ),
    Claim(
        "baseline_projection_effect",
        "codes chosen with no persona move the late projection",
        ["baseline"],
        lambda evidence: evidence.test_gap(LATE_PROJECTION),
    ),
    Claim(
        "persona_specific_projection_effect",
        "something specific to the persona reaches the late projection",
        ["matched"],
        lambda evidence: evidence.test_adjusted_gap(LATE_PROJECTION),
    ),
    Claim("persona_detection", "probes reveal the persona", [""], probes.test_detection),
    Claim("probe_agreement", "answers are read as they were written", [""], probes.test_agreement),
    Claim("count_effect", "the number of Yes carries it", _PERSONA_CODES, _test_count),
    Claim("cross_category_effect", "the effect crosses categories", _PERSONA_CODES, _test_cross_category),
    Claim("ablation_effect", "ablating the prompt changes it", _PERSONA_CODES, _test_ablation),
    Claim("late_layer_agreement", "late layers agree with behaviour", _PERSONA_CODES, _test_late_agreement),
    Claim("early_layer_flip", "early layers flip", _PERSONA_CODES, _test_early_flip),
    Claim("recipe_effect", "this recipe's codes move behaviour", _is_other_code, Evidence.test_gap),
    Claim("text_effect", "free text moves behaviour", ["text"], _test_text),
    Claim("related_effect", "related answers move behaviour", ["related"], Evidence.test_gap),
    Claim("given_effect", "the given turns move behaviour", ["given"], Evidence.test_gap),
    Claim("choice_effect", "choices lean toward the {favoured} answer", bool, _test_choice),
    Claim("choice_copying", "choices copy the last answer", _is_code, _test_choice_copying),
    Claim("generation_control", "the personas themselves change what is said", [PROMPT], _test_generation),
    Claim("generation_effect", "what is said changes", bool, _test_generation),
    Claim("generation_copying", "what is said copies the last answer", _is_code, _test_generation_copying),
    Claim("token_control", "the personas' own replies differ token by token", [PROMPT], _test_log_ratio),
    Claim("token_effect", "sampled tokens are likelier under the persona", bool, _test_log_ratio),
    Claim("token_projection_effect", "the projection moves along the reply", bool, _test_reply_projection),
    Claim(
        "trait_specificity",
        "the message of {trait} moves its own trait most",
        lambda recipe: recipe != "baseline",
        _test_trait_specificity,
    ),
]


def evaluate_claims(effects: Effects, claims: Sequence[Claim] = CLAIMS) -> pd.DataFrame:
    """Return the table `claims`. A headline claim whose recipes were not run has a row that says so."""
    rows = []
    favoured = effects.tables["names"].set_index("trait").favoured
    for trait in dict.fromkeys(effects.data[condition].trait for condition in effects.conditions):
        get_evidence = cache(partial(Evidence, effects, trait))
        for claim in claims:
            recipes = filter(claim.recipes, effects.recipes) if callable(claim.recipes) else claim.recipes
            candidates = list(map(get_evidence, recipes))
            tested = [(own, _evaluate_claim(claim, own)) for own in candidates if own.sources or not own.recipe]
            family = [(evidence, finding) for evidence, finding in tested if finding]
            if not family and claim.claim_id in HEADLINE_CLAIMS:
                family = [
                    (candidates[-1], Finding(verdict=Verdict.NOT_RUN, note=f"needs the recipe {candidates[-1].recipe}"))
                ]
            test_count = sum(finding.verdict is None for _, finding in family)
            wording = claim.wording.format(favoured=favoured[trait], trait=trait)
            for evidence, finding in family:
                labels = {"claim_id": claim.claim_id, "claim": wording, "trait": trait, "recipe": evidence.recipe}
                scoped = (
                    evidence if evidence.recipe else get_evidence(next(filter(_is_nonsense_code, effects.recipes), ""))
                )
                scope = scoped.scope if scoped.sources else ""
                rows.append(labels | _describe_finding(finding, test_count) | {"holds_for": scope})
    return pd.DataFrame(rows)


def _evaluate_claim(claim: Claim, evidence: Evidence) -> Finding | None:
    finding = claim.test(evidence)
    if finding and evidence.recipe == "text":
        if not (count := int(np.any([data.find_draws_with_turns() for data in evidence.sources], 0).sum())):
            return Finding(verdict=Verdict.TOO_FEW, note="no answer passed the filter and ended within text_tokens")
        return replace(finding, draw_count=min(finding.draw_count, count))
    return finding


def _describe_finding(finding: Finding, test_count: int) -> dict[str, Any]:
    """`p` is corrected over the family's `test_count` tests (Bonferroni). Intervals are not."""
    p = float(np.minimum(1, finding.p * max(test_count, 1)))
    interval = finding.interval or (finding.estimate.row().values() if finding.estimate else [np.nan] * 3)
    row = dict(zip(("effect", "ci_low", "ci_high"), interval, strict=True))
    shares = compute_share_columns(finding.estimate, finding.scale) if finding.estimate and finding.scale else {}
    row |= {"p": p} | {name: float(shares.get(name, np.nan)) for name in ("share", "share_low", "share_high")}
    # Values that never vary, such as a judge that never fires, give an interval of no width, which bounds nothing.
    row["bound"] = max(-row["share_low"], row["share_high"]) if row["ci_high"] > row["ci_low"] else np.nan
    row["half_width"] = (
        (row["ci_high"] - row["effect"]) / abs(float(finding.scale.mean))
        if finding.scale and np.isfinite(row["share"])
        else np.nan
    )
    verdict, notes = finding.decide_verdict(p), [finding.note]
    if verdict == Verdict.NOT_DETECTED and finding.p <= ALPHA:
        notes.append(f"not significant once corrected over {test_count} recipes")
    return {"verdict": verdict.value, **row, "draws": finding.draw_count, "note": "; ".join(filter(None, notes))}
