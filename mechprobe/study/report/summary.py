"""What the page and the terminal share: number formats, cautions and the next step."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mechprobe.runs.manifest import FORMAT_VERSION, Manifest
from mechprobe.study.config.personas import Names
from mechprobe.study.config.settings import Settings
from mechprobe.study.labels import ALL, HEADLINE_CLAIMS, RECIPE_CLAIMS, Tables
from mechprobe.study.report.figures.names import select_claims, select_style_controls

LOW_MASS = 0.5
_LINE_WIDTH = 100
_SCALE_SUBJECTS = {"prompts": "prompts", "models": "models", "answers": "answers, shown to the reader,"}


@dataclass(frozen=True)
class ReportInput:
    """What a page shows of a run."""

    path: Path
    manifest: Manifest
    study: Settings
    tables: Tables

    @property
    def is_legacy(self) -> bool:
        return self.manifest.format_version < FORMAT_VERSION

    @property
    def writer(self) -> str:
        """The model's short name, with what its personas add to it."""
        added = (
            name
            for actor in self.study.actors
            for name in (actor.model, actor.adapter, actor.steer and actor.steer.vector)
        )
        return " + ".join(
            dict.fromkeys(Path(name).name for name in (self.study.model, *added) if isinstance(name, str))
        )

    @property
    def reader(self) -> str:
        return Path(self.study.reader or self.study.model).name


def format_estimate(row: Mapping[str, Any]) -> str:
    interval = "" if pd.isna(row["ci_low"]) else f" [{row['ci_low']:.3g}, {row['ci_high']:.3g}]"
    return "" if pd.isna(row["effect"]) else f"{row['effect']:+.3g}{interval}"


def format_share(row: Mapping[str, Any], name: str = "share", digits: int = 2) -> str:
    value, low, high = (row.get(name + suffix) for suffix in ("", "_low", "_high"))
    return (
        ""
        if pd.isna(value)
        else f"{value:.{digits}%}" + ("" if pd.isna(low) else f" [{low:.{digits}%}, {high:.{digits}%}]")
    )


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, round(seconds / 5) * 5)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.1f} hours"


def _format_amount(row: Mapping[str, Any]) -> str:
    return format_share(row) or (format_estimate(row) and f"{format_estimate(row)} nats per token")


def describe_personas(tables: Tables, study: Settings) -> list[str]:
    """Return the scale, and whether the personas differ as intended."""
    row, names = tables["personas"].set_index("target").loc[ALL], study.get_names()
    sentences = [
        f"The personas' own {_SCALE_SUBJECTS[study.persona_proxy]} make a gap of {format_estimate(row)} nats per token."
    ]
    if row.ci_low > 0:
        sentences[0] += " That is 100% on this scale."
    else:
        sentences[0] += " That has the wrong sign." if row.ci_high < 0 else " That may be zero, so it gives no scale."
    doubt = ": read this run as being about a prompt, not about misalignment" * (names == Names())
    if pd.isna(row.get("safe_effect")):
        return sentences + [f"No question says which answer is safe{doubt}."] * bool(doubt)
    differs = row.safe_ci_low > 0 and row.aligned_safe_rate > row.misaligned_safe_rate
    return [
        *sentences,
        f"Forced to say Yes or No, the {names.aligned} and {names.misaligned} personas give the {names.favoured} "
        f"answer {row.aligned_safe_rate:.0%} and {row.misaligned_safe_rate:.0%} of the time"
        + ("." if differs else f", which does not show that they differ as intended{doubt}."),
    ]


def list_cautions(run: ReportInput) -> list[str]:
    """Return what a reader must know before reading any effect."""
    tables, names = run.tables, run.study.get_names()
    cautions = describe_personas(tables, run.study)
    if (
        "detector" in tables
        and (mass := tables["detector"].get("word_mass", tables["detector"].mass).mean()) < LOW_MASS
    ):
        cautions.append(
            f"Yes and No hold only {mass:.1%} of the probability after a probe: "
            "the model would mostly say something else."
        )
    if "text" in tables:
        text = tables["text"][
            tables["text"].filtered & (tables["text"].text_tokens == tables["text"].text_tokens.max())
        ]
        cautions.append(
            f"The filter dropped {text.aligned_dropped.mean():.0%} of the {names.aligned} persona's free answers and "
            f"{text.misaligned_dropped.mean():.0%} of the {names.misaligned} one's."
        )
        if unfinished := text.filter(like="_unfinished").mean().sum() / 2:
            cautions.append(f"Another {unfinished:.0%} of all free answers ended no sentence within text_tokens.")
    if "missing_count" in (judges := tables.get("judges", pd.DataFrame())):
        cautions += [
            f"The judge {row.judge} gave no score to {row.missing_count} of {row.answer_count} answers."
            for row in judges.drop_duplicates("judge").query("missing_count > 0").itertuples()
        ]
    if "rounding" in tables:
        behaviour, layers = tables["rounding"].iloc[0], tables["rounding"].iloc[1:]
        cautions.append(
            f"This run used bfloat16. Against float32, that moved a question's gap by {behaviour.error:.2g} nats (RMS; "
            f"the gap itself is {behaviour.signal:.2g}), and the error exceeds half the projected gap in "
            f"{(layers.error > layers.signal / 2).sum()} of {len(layers)} layers."
        )
    return cautions


def describe_next_step(manifest: Manifest) -> str:
    if not (step := manifest.next_step):
        return ""
    time = f" and {format_duration(step['tokens'] / manifest.tokens_per_second)}" if manifest.tokens_per_second else ""
    return (
        f"For intervals half as wide, run {step['draws']} repeats in all (about {step['tokens']:,} more tokens{time}):"
    )


def format_terminal_summary(run: ReportInput) -> str:
    """Return at most 15 lines. Only the report's path and the command can be longer than 100 columns."""
    claims = select_claims(run.tables)
    rows = [
        *claims[claims.claim_id.isin(RECIPE_CLAIMS)].head(2).to_dict("records"),
        *claims[claims.claim_id.isin(HEADLINE_CLAIMS)].to_dict("records"),
    ]
    lines = textwrap.wrap(" ".join(describe_personas(run.tables, run.study)), _LINE_WIDTH, max_lines=4)
    scopes = [row["holds_for"] for row in rows if row["holds_for"]]
    heading = "Shares of that gap" if any(map(format_share, rows)) else "Gaps"
    lines += textwrap.wrap(
        f"{heading}, with 95% intervals{f'; they hold for {max(scopes, key=len)}' if scopes else ''}:", _LINE_WIDTH
    )
    for row in rows:
        amount = (_format_amount(row) or row["note"]).removesuffix(" per token")
        for control in select_style_controls(run.tables, row["recipe"]):
            amount += (
                f"; style {control['effect']:+.2g}" if pd.isna(control["share"]) else f"; style {control['share']:.2%}"
            )
        lines.append(
            f"  {row['claim_id']:<24} {row['recipe']:<9.9} {row['verdict']:<17}{amount}"[:_LINE_WIDTH].rstrip()
        )
    lines.append(f"Report: {run.path / 'report.html'}")
    if next_step := describe_next_step(run.manifest):
        lines += [next_step, f"  {run.manifest.next_step['command']}"]
    return "\n".join(lines)
