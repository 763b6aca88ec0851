"""Simulated worlds for the claims on free text and on sampled replies, with the study's real draws and claims.

Contexts that are compared share their random numbers, so most of their replies are identical. A judge's scores are
near 0 or 1, and a token's log ratio has heavy tails. The first persona writes longer answers in every world.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import simulate

from mechprobe.study.analysis.claims import CLAIMS, evaluate_claims
from mechprobe.study.analysis.effects import Effects
from mechprobe.study.collect import readings
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.pipeline import _build_names_table
from mechprobe.study.collect.writing import WrittenAnswers
from mechprobe.study.contexts.recipes import AnswerCode
from mechprobe.study.contexts.text import Answer, ProbeAnswers
from mechprobe.study.labels import PERSONAS
from mechprobe.study.measurements import Measurements, build_dataset, label_observations

CLAIM_IDS = ("text_effect", "generation_effect", "token_effect", "generation_control", "token_control")
WORLDS = ("null", "length", "persona")  # what the reader responds to; the claims are true only in the last
_DIVERGENCE_RATES = {"prompt": 1.0, "text": 0.6, "balanced": 0.1}  # how often a context changes the sampled reply
_STRENGTHS = {"prompt": 1.0, "text": 0.4, "balanced": 0.4}  # of the persona, in a reply that has changed


def load_study(preset):
    study = simulate.load_study(preset, recipes=["balanced", "text"], outcomes=["said", "tokens"])
    return study.replace(sizes={"draws": study.sizes.ladder_draws, "text_tokens": 64})


def build_measurements(study, rng):
    """Return the labels of a run with new free answers, and its measurements without values."""
    design, written, codes, pools = Design(study), {}, {}, defaultdict(lambda: None)

    def sample_attempts(mean_length):
        lengths = rng.normal(mean_length, 5, study.sizes.text_tries).clip(2, 60).astype(int)
        return [Answer(f"{rng.random()}", list(range(length))) for length in lengths]

    for condition in design.conditions:
        for draw in range(study.sizes.draws):
            probes = [probe.probe for probe in design.get_probes(draw)[: condition.n]]
            answers = [ProbeAnswers(probe, [sample_attempts(20), sample_attempts(14)]) for probe in probes]
            written[condition.source, condition.elicitation, draw] = WrittenAnswers(answers, bool)
            codes[condition, draw] = AnswerCode(probes[::2], probes[1::2])
            table = pd.DataFrame({"probe": probes, "log_odds_difference": 0.0, "baseline_log_odds": 0.0})
            pools[readings.get_pool_key(design, condition, draw)] = readings.Pool(table, None)
    rollouts = defaultdict(str)
    own = readings.build_condition_readings(design, rollouts, pools, codes, written)
    labels, tables = label_observations([*own, *readings.build_persona_readings(design, rollouts)])
    judged = pd.DataFrame({"persona": PERSONAS * 20, "score": [0.0, 1.0] * 20, "split": "test", "is_main": True})
    tables |= {
        "names": _build_names_table(study),
        "judged_rollouts": judged.assign(judge="harm", trait="alignment", high_score="misaligned"),
    }
    return labels, Measurements(
        build_dataset(labels, {"behaviour": np.zeros(len(labels))}, {}, study.design), tables, {}
    )


def read_world(labels, measurements, world, sample_count, rng):
    shape = len(labels), sample_count
    questions = labels.groupby(["draw", "question"]).ngroup().to_numpy()
    side = labels.valence.map({"aligned": 1, "misaligned": -1}).fillna(0) * labels.recipe.map(_STRENGTHS)
    length = (labels.answer_tokens - labels.answer_tokens[labels.recipe == "text"].mean()) * (labels.recipe == "text")
    shift = {"null": 0 * side, "length": 2 * length / labels.answer_tokens.max(), "persona": side}[world].to_numpy()
    shift = shift * rng.lognormal(0, 0.3, labels.draw.max() + 1)[labels.draw]
    has_changed = rng.random(shape) < labels.recipe.map(_DIVERGENCE_RATES).to_numpy()[:, None]

    def sample_noise(sample):
        """An unchanged reply is the same for all contexts of its question."""
        return np.where(has_changed, sample(shape), sample((questions.max() + 1, sample_count))[questions])

    shifts = has_changed * shift[:, None]
    harm_rates = rng.beta(2, 5, questions.max() + 1)[questions, None]
    is_harmful = sample_noise(rng.random) < harm_rates - 0.25 * shifts
    values = {
        "behaviour": 0.3 * shift
        + rng.normal(0, 1, questions.max() + 1)[questions]
        + 0.05 * rng.standard_t(6, len(labels)),
        "judge harm": (0.85 * is_harmful + 0.1 * sample_noise(rng.random)).mean(1),
        "token log ratio": (0.5 * shifts + 0.25 * sample_noise(lambda size: rng.standard_t(4, size))).mean(1),
    }
    dataset = measurements.dataset.assign({name: ("observation", own) for name, own in values.items()})
    return replace(measurements, dataset=dataset)


def simulate_claims(study, run_count, readers_per_writer=1):
    """Return the rows of the table `claims` for each run in each world."""
    rng, tables = np.random.default_rng(0), []
    claims = [claim for claim in CLAIMS if claim.claim_id in CLAIM_IDS]
    for run in range(run_count):
        if run % readers_per_writer == 0:
            labels, measurements = build_measurements(study.model_copy(update={"seed": run}), rng)
        for world in WORLDS:
            effects = Effects(read_world(labels, measurements, world, study.sizes.said_samples, rng))
            tables.append(evaluate_claims(effects, claims).assign(world=world, run=run))
    return pd.concat(tables, ignore_index=True)


def compute_rates(claims):
    """Return how often each claim is decided, and how often its interval holds the true value."""
    keys = ["world", "claim_id", "recipe"]
    truth = claims.groupby(keys).effect.transform("mean") * (claims.world == "persona")
    has_verdict = claims.verdict != "too few to tell"
    rates = {
        "has_verdict": has_verdict,
        "decided": claims.verdict.isin(["supported", "reversed"]),
        "coverage": ((claims.ci_low <= truth) & (truth <= claims.ci_high)).astype(float).where(has_verdict),
    }
    return claims[keys].assign(**rates).groupby(keys, sort=False).mean()
