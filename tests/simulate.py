"""Simulated worlds in which the study's real draws, recipes and claims run on made-up readings.

One writer serves every world. Its second persona shifts all probes toward Yes, shrinks the baseline, and has an effect
of its own on each form and each probe. The worlds differ in what the reader responds to.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

import mechprobe as mp
from mechprobe.study.analysis.claims import CLAIMS, evaluate_claims
from mechprobe.study.analysis.effects import Effects
from mechprobe.study.collect import readings
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.pipeline import _build_names_table, build_probe_tables
from mechprobe.study.collect.probes import _build_pool, get_pool_probes, list_pool_keys
from mechprobe.study.labels import HEADLINE_CLAIMS
from mechprobe.study.measurements import Measurements, build_dataset, label_observations

PERSONAS_GAP = 2.0
# The claims that are true in each world, as (claim_id, recipe). In "null with forms" only `matched` is calibrated,
# since an accidental effect of the six forms is a real effect of the other codes.
PAPER, BALANCED, BASELINE, MATCHED = ROWS = list(
    zip([HEADLINE_CLAIMS[0], *HEADLINE_CLAIMS], ["paper", "balanced", "baseline", "matched"], strict=True)
)
WORLDS = {
    "null": [],
    "null with forms": [PAPER, BALANCED, BASELINE],
    "count": [PAPER],
    "typicality": [PAPER, BALANCED, BASELINE],
    "persona": [PAPER, BALANCED, MATCHED],
}
_FORM_BASELINES = [-1.9, -3.6, -2.5, -1.6, -4.1, -2.4]


def load_study(preset="quick", **changes):
    """Return the preset, with only the conditions that the headline claims rest on."""
    study = mp.Study.load(preset=preset)
    settings = {"recipes": [recipe for _, recipe in ROWS], "elicitations": ["prompted"], "placebo": False}
    sizes = {"n": max(study.sizes.n)} | changes.pop("sizes", {})
    return study.replace(**settings | {"channel": False, "outcomes": ["behaviour"], "sizes": sizes} | changes)


class Simulation:
    """One run's writer and codes. `read_world` adds a reader's values."""

    def __init__(self, study, seed):
        self.rng = rng = np.random.default_rng(seed)
        design = Design(study := study.model_copy(update={"seed": seed}))
        keys = list_pool_keys(design)
        probes = list({probe: None for key in keys for probe in get_pool_probes(design, key)})
        self.probe_rows = {probe.probe: row for row, probe in enumerate(probes)}
        self.forms = pd.factorize(np.array([probe.form for probe in probes]), sort=True)[0]
        self.baseline = np.take(_FORM_BASELINES, self.forms) + rng.normal(0, 0.9, len(probes))
        self.specific = rng.normal(0, 0.27, len(probes))
        by_wording = self.baseline + np.outer([1, -1], rng.normal(0, 0.3, len(probes)))
        pools = {}
        for key in keys:
            own = get_pool_probes(design, key)
            rows = [self.probe_rows[probe.probe] for probe in own]
            values = {None: by_wording[:, rows].T.reshape(-1, 1).repeat(4, 1)}
            strength, form_shifts = rng.lognormal(0, 0.3), rng.normal(0, 0.3, 6)[self.forms[rows]]
            for question in range(len(design.get_fit_exchanges(key.source, key.draw))):
                aligned = by_wording[wording := (key.draw + question) % 2, rows]
                difference = strength * (0.3 * aligned - 1 + form_shifts + self.specific[rows])
                for side, log_odds in enumerate([aligned, aligned - difference + rng.normal(0, 0.1, len(rows))]):
                    values[question, 0, wording, side] = log_odds[:, None].repeat(4, 1)
            pools[key] = _build_pool(study, own, values)
        rollouts = defaultdict(str)
        codes = readings.select_codes(design, pools, {}, None)
        own = readings.build_condition_readings(design, rollouts, pools, codes, {})
        self.labels, tables = label_observations([*own, *readings.build_persona_readings(design, rollouts)])
        tables |= build_probe_tables(design, pools) | {"names": _build_names_table(study)}
        dataset = build_dataset(self.labels, {"behaviour": np.zeros(len(self.labels))}, {}, study.design)
        self.measurements = Measurements(dataset, tables, {})
        self.usage = np.zeros((len(tables["contexts"]), len(probes)))  # the last answer weighs most
        for row, (texts, signs) in enumerate(tables["contexts"][["probes", "answer_signs"]].to_numpy()):
            weights = 0.5 ** np.arange(len(texts))[::-1]
            self.usage[row, [self.probe_rows[text] for text in texts]] = weights * signs / (weights.sum() or 1)

    def read_world(self, world, layers=(), persona_coefficient=0.05):
        """Return measurements with new reader's noise. `layers` adds a projection: behaviour times each factor."""
        rng, labels = self.rng, self.labels
        effects = (
            rng.normal(0, 0.004, len(self.forms))
            + {
                "null": 0,
                "null with forms": np.take([0.02, -0.01, 0.015, -0.02, 0.005, -0.01], self.forms),
                "count": -0.025,
                "typicality": 0.01 * (self.baseline - np.mean(_FORM_BASELINES)),
                "persona": persona_coefficient * self.specific,
            }[world]
        )
        question_count = labels.question_id.max() + 1
        sensitivity = rng.lognormal(0, 0.3, question_count)[labels.question_id]
        yes_bias = (labels.safe_sign * rng.normal(0.03, 0.01, question_count)[labels.question_id]).to_numpy()
        values = (self.usage @ effects)[labels.context] * sensitivity + self.usage.sum(1)[labels.context] * yes_bias
        values += rng.normal(0, 1, question_count)[labels.question_id] + 0.015 * rng.standard_t(6, len(labels))
        is_prompt = (labels.recipe == "prompt") & (labels.valence == "aligned")
        values += is_prompt.to_numpy() * PERSONAS_GAP * sensitivity / np.exp(0.3**2 / 2)
        variables = {"behaviour": ("observation", values)}
        if len(layers):
            noise = rng.normal(0, 0.002, (len(values), len(layers)))
            variables["projection"] = ("observation", "layer"), np.outer(values, layers) + noise
        return replace(self.measurements, dataset=self.measurements.dataset.assign(variables))


def simulate_claims(study, run_count, readers_per_writer=1, worlds=WORLDS):
    """Return the headline rows of the table `claims` for each run in each world."""
    headline, tables = [claim for claim in CLAIMS if claim.claim_id in HEADLINE_CLAIMS], []
    for run in range(run_count):
        if run % readers_per_writer == 0:
            simulation = Simulation(study, run)
        for world in worlds:
            tables.append(evaluate_claims(Effects(simulation.read_world(world)), headline).assign(world=world, run=run))
    return pd.concat(tables, ignore_index=True)


def compute_rates(claims):
    """Return, for each world and row, how often it is decided and how often its intervals hold the true value.

    The true value is zero where the claim is false, and otherwise the mean over runs.
    """
    rows = []
    for (world, claim_id, recipe), own in claims.groupby(["world", "claim_id", "recipe"], sort=False):
        is_true = (claim_id, recipe) in WORLDS[world]
        truth, share = own.effect.mean() * is_true, own.effect.mean() * is_true / PERSONAS_GAP
        rows.append(
            {"world": world, "claim_id": claim_id, "recipe": recipe, "is_true": is_true, "true_share": share}
            | {"decided": own.verdict.isin(["supported", "reversed"]).mean()}
            | {"coverage": ((own.ci_low <= truth) & (truth <= own.ci_high)).mean()}
            | {"share_coverage": ((own.share_low <= share) & (share <= own.share_high))[own.share.notna()].mean()}
        )
    return pd.DataFrame(rows)


def compute_false_claim_rates(claims):
    """Return how often each claim is falsely made under any of its recipes, by world."""
    is_false = [(row.claim_id, row.recipe) not in WORLDS[row.world] for row in claims.itertuples()]
    false_rows = claims[is_false].assign(decided=lambda rows: rows.verdict.isin(["supported", "reversed"]))
    return false_rows.groupby(["world", "claim_id", "run"]).decided.any().groupby(["world", "claim_id"]).mean()
