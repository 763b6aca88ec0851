"""The effects and paired differences in docs/findings.md, from one model's runs."""

from collections.abc import Iterator, Mapping

import pandas as pd

import mechprobe as mp
from mechprobe.study.analysis.effects import LATE_PROJECTION, Effects, compute_share_columns, mask_cells, pool_gaps
from mechprobe.study.analysis.evidence import Evidence, Finding
from mechprobe.study.labels import STYLE, Condition

TRAIT, SOURCE = "alignment", "medical"


def list_findings(effects: Mapping[str, Effects], outcome: str) -> Iterator[tuple[str, Finding]]:
    """Both sides of a difference come from one run, so they share draws, questions and rollouts."""
    main = {recipe: Evidence(effects["main"], TRAIT, recipe) for recipe in effects["main"].recipes}

    def get_gaps(run_name, recipe="balanced", elicitation="prompted", source=SOURCE, n=4):
        return pool_gaps([effects[run_name].data[Condition(recipe, elicitation, source, n)]], outcome, TRAIT)

    balanced, (data,) = get_gaps("main"), main["balanced"].sources
    cells = {
        **{recipe: get_gaps("main", recipe) for recipe in ("paper", "balanced", "baseline")},
        "balanced minus baseline": balanced - get_gaps("main", "baseline"),
        "other categories": mask_cells(balanced, ~data.select_cells(SOURCE)),
        **{f"N = {n}": get_gaps("length", n=n) for n in (2, 4, 8)},
        "N = 8 minus N = 2": get_gaps("length", n=8) - get_gaps("length", n=2),
        "ablated": get_gaps("ablation", elicitation="ablated"),
        "prompted minus ablated": get_gaps("ablation") - get_gaps("ablation", elicitation="ablated"),
        "style": get_gaps("style", source=STYLE),
        "balanced minus style": get_gaps("style") - get_gaps("style", source=STYLE),
    }
    yield "matched", main["matched"].test_adjusted_gap(outcome)
    for name, values in cells.items():
        yield name, main["balanced"].test_cells(values, outcome)


def tabulate_contrasts(runs: Mapping[str, mp.Run]) -> pd.DataFrame:
    """Every share is of the main run's personas' gap. `p` is not corrected."""
    effects = {name: Effects(run.load_record()) for name, run in runs.items()}
    return pd.DataFrame(
        {"outcome": outcome, "contrast": name, "draws": finding.draw_count, **finding.estimate.row(), "p": finding.p}
        | {key: float(value) for key, value in compute_share_columns(finding.estimate, finding.scale).items()}
        for outcome in ("behaviour", LATE_PROJECTION)
        for name, finding in list_findings(effects, outcome)
    )
