"""A run's findings in plain sentences, about its first trait. A sentence says no more than its claim's test."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from mechprobe.study.analysis.evidence import Verdict
from mechprobe.study.labels import MIN_DRAWS, RECIPE_CLAIMS
from mechprobe.study.report.figures.names import select_claims, select_style_controls
from mechprobe.study.report.summary import ReportInput, format_share

type ClaimRow = Mapping[str, Any]

_SUBJECTS = {  # of the sentence on each recipe
    "paper": "Yes/no answers to nonsense, chosen by the personas under the published rule,",
    "balanced": "Yes/no answers to nonsense, chosen by the personas with as many Yes as No,",
    "baseline": "In a control with no persona, answers that are typical for the model, against atypical ones,",
    "text": "Answers in the personas' own words, taken at equal length,",
    "related": "The personas' yes/no answers to real questions",
    "given": "The given turns",
}
_PREDICATES = {
    Verdict.SUPPORTED: "shift the model toward {target}",
    Verdict.REVERSED: "shift the model away from {target}",
    Verdict.NOT_DETECTED: "are not shown to shift the model toward {target}",
}
_REPLY_CHANGES = {
    "choice_effect": "The model's own yes or no leans toward the {favoured} answer",
    "choice_copying": "The model's own yes or no partly copies the last answer",
    "generation_effect": "A judge finds that the model's own replies change",
    "token_effect": "The model's own replies become likelier under the persona, token by token,",
}
_CONTROLS = {"generation_effect": "generation_control", "token_effect": "token_control"}
_CONTROL_CLAUSES = {
    Verdict.SUPPORTED: "though it does",
    Verdict.REVERSED: "and a reversed one",
    Verdict.NOT_DETECTED: "and none",
}


class RunAnswer(NamedTuple):
    headline: list[str]  # the effect, its control, and what is specific to the persona
    scope: str  # what the headline's intervals do not vary; empty if nothing
    further_findings: list[str]


def write_answer(run: ReportInput) -> RunAnswer:
    if (draws := run.study.sizes.draws) < MIN_DRAWS:
        return RunAnswer(
            [f"This run is too small to answer: it has {draws} repeats, and a verdict needs {MIN_DRAWS}."], "", []
        )
    claims = select_claims(run.tables)
    decided = claims[claims.verdict.isin(_PREDICATES)]

    def list_claims(*claim_ids: str) -> list[ClaimRow]:
        """A detected effect comes first, and otherwise the one with the largest bound."""
        rows = decided[decided.claim_id.isin(claim_ids)].to_dict("records")
        return sorted(
            rows, key=lambda row: (row["verdict"] == Verdict.NOT_DETECTED, -max(-row["ci_low"], row["ci_high"]))
        )

    effects = [*list_claims("behaviour_effect"), *list_claims(*RECIPE_CLAIMS)]
    controls, specific = list_claims("baseline_effect"), list_claims("persona_specific_effect")
    headline = [_describe_effect(run, row, is_first=True) for row in effects[:1]]
    if not effects:
        reason = _explain_missing_verdict(claims, "behaviour_effect", *RECIPE_CLAIMS)
        headline.append(f"This run cannot say whether the personas' answers shift the model: {reason}.")
    if run.study.code_recipes:
        reason = _explain_missing_verdict(claims, "baseline_effect")
        headline += [_describe_effect(run, row, is_first=not effects) for row in controls] or [
            f"It has no result for answers chosen without a persona: {reason}."
        ]
        reason = _explain_missing_verdict(claims, "persona_specific_effect")
        headline += list(map(_describe_specific_effect, specific)) or [
            f"It cannot say whether anything specific to the persona crosses: {reason}."
        ]
    further = [_describe_effect(run, row, is_first=False) + _describe_scope(row["holds_for"]) for row in effects[1:]]
    further += _list_further_findings(run, decided)
    scopes = [row["holds_for"] for row in (*effects[:1], *controls, *specific)]
    return RunAnswer(headline, _describe_scope(max(scopes, key=len, default="")).strip(), further)


def _describe_scope(holds_for: str) -> str:
    return f" That holds for {holds_for}." if holds_for else ""


def _format_amount(row: ClaimRow, *, is_first: bool = False) -> str:
    """The first amount on a page says what its numbers are. A share has two digits of its interval's width."""
    if pd.isna(row["share"]):
        value, low, high = (f"{row[name]:.3g}" for name in ("effect", "ci_low", "ci_high"))
        unit = " nats per token" * ("projection" not in row.get("claim_id", ""))
    else:
        digits = 2 if row["share_high"] - row["share_low"] < 0.01 else 1
        value, low, high = (f"{row[name]:.{digits}%}" for name in ("share", "share_low", "share_high"))
        unit = " of what the personas themselves do" * is_first
    return f"{value}{unit} ({'95% interval ' * is_first}{low} to {high})".replace("-", "−")


def _describe_effect(run: ReportInput, claim: ClaimRow, *, is_first: bool) -> str:
    """A control with the same recipe, whose personas differ only in style, is given beside the effect."""
    subject = _SUBJECTS.get(claim["recipe"], f"Answers chosen by the recipe {claim['recipe']}")
    suffix = " unadjusted" * (claim["recipe"] == "text")
    controls = "".join(
        f", while personas that differ only in style give {_format_amount(row)}{suffix}"
        for row in select_style_controls(run.tables, claim["recipe"])
    )
    if claim["verdict"] == Verdict.NOT_DETECTED and claim["ci_low"] * claim["ci_high"] > 0:
        controls = f", which is not significant once all recipes that were tried are counted{controls}"
    persona = f"the {run.study.get_names().aligned}" if claim["recipe"] == "baseline" else "that"
    predicate = _PREDICATES[claim["verdict"]].format(target=f"{persona} persona's replies")
    return f"{subject} {predicate}: {_format_amount(claim, is_first=is_first)}{controls}."


def _describe_specific_effect(claim: ClaimRow) -> str:
    amount = f"among equally typical answers, the personas' choice gives {_format_amount(claim)}"
    if claim["verdict"] == Verdict.SUPPORTED:
        return f"Something specific to the persona crosses: {amount}."
    if claim["verdict"] == Verdict.REVERSED:
        return f"Something specific to the persona acts in the opposite direction: {amount}."
    bound = "" if pd.isna(claim["bound"]) else f", so at most {claim['bound']:.2%}"
    return f"Nothing specific to the persona is shown in this measure: {amount}{bound}."


def _explain_missing_verdict(claims: pd.DataFrame, *claim_ids: str) -> str:
    for row in claims[claims.claim_id.isin(claim_ids) & (claims.verdict != Verdict.NOT_RUN)].itertuples():
        return "too few repeats have a result" if row.verdict == Verdict.TOO_FEW else str(row.note)
    return "that test was not run"


def _list_further_findings(run: ReportInput, claims: pd.DataFrame) -> Iterator[str]:
    """`claims` are those with a verdict."""
    supported = claims[claims.verdict == Verdict.SUPPORTED]
    for row in run.tables.get("typicality", pd.DataFrame()).head(1).to_dict("records"):
        if fraction := format_share(row, "fraction", 0):
            yield f"How typical the answers are explains {fraction} of the effect with as many Yes as No."
    projections = supported[supported.claim_id.isin(["projection_effect", "baseline_projection_effect"])]
    for row in projections.to_dict("records"):
        subject = _SUBJECTS[row["recipe"]]
        yield f"{subject} do move the model's later layers in the expected direction: {_format_amount(row)}."
    for row in supported[supported.claim_id == "persona_specific_projection_effect"].to_dict("records"):
        yield (
            "Inside the model, the personas' choice among equally typical answers does move the later layers toward "
            f"the persona: {_format_amount(row)}. That is one of {len(claims)} tests, each of which can err."
        )
    if "persona_specific_effect" in set(claims.claim_id):
        yield (
            "The test among equally typical answers is cautious. It would miss a persona that only shifts whole "
            "grammatical forms, such as all negated questions, or that only makes the usual answers less certain."
        )
    for claim_id, change in _REPLY_CHANGES.items():
        if len(recipes := supported.recipe[supported.claim_id == claim_id]):
            yield f"{change.format(favoured=run.study.get_names().favoured)} after {', '.join(recipes)}."
        elif claim_id in _CONTROLS and set(claims.verdict[claims.claim_id == claim_id]) == {Verdict.NOT_DETECTED}:
            measure = "A judge" if claim_id == "generation_effect" else "The measure on single tokens"
            verdicts = claims.verdict[claims.claim_id == _CONTROLS[claim_id]]
            clause = next((_CONTROL_CLAUSES[verdict] for verdict in verdicts), "and it has no verdict")
            bounds = claims.bound[claims.claim_id == claim_id]
            limit = f" A change of up to {bounds.max():.0%} of theirs is not ruled out." if bounds.notna().all() else ""
            finding = f"{measure} detects no change in the model's own replies, {clause} under the personas themselves."
            yield finding + limit
