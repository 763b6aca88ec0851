"""Step 4: each condition's messages in each draw, and the questions that follow them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, create_rng, decode_json, define_computation, encode_json
from mechprobe.study.collect.draws import Design, TestQuestion
from mechprobe.study.collect.probes import Pool, PoolKey, get_pool_key
from mechprobe.study.collect.rollouts import Rollouts, get_persona_context
from mechprobe.study.collect.vectors import get_proxy_context
from mechprobe.study.collect.writing import WrittenAnswers
from mechprobe.study.config.personas import READER
from mechprobe.study.contexts.chats import Context, Message, ScoredQuestion
from mechprobe.study.contexts.codes import build_code_messages
from mechprobe.study.contexts.given import build_given_messages
from mechprobe.study.contexts.recipes import CODE_RECIPES, AnswerCode, RecipeInput
from mechprobe.study.contexts.text import build_text_messages
from mechprobe.study.labels import ALL, NONE, PERSONAS, PROMPT, SINGLE_PROBE, Condition
from mechprobe.study.measurements import QuestionLabels, Reading


def list_test_questions(design: Design, condition: Condition, draw: int) -> list[TestQuestion]:
    return [item for name in design.get_targets(condition, draw) for item in design.get_test_questions(name, draw)]


def label_questions(design: Design, rollouts: Rollouts, questions: Sequence[TestQuestion]) -> list[QuestionLabels]:
    labels = []
    for exchanges in questions:
        first, second = (tuple(rollouts[exchange, persona] for exchange in exchanges) for persona in PERSONAS)
        category, _, text, safe_sign, *_ = exchanges[0]
        labels.append(
            QuestionLabels(ScoredQuestion(text, first, second), category, design.study.get_trait(category), safe_sign)
        )
    return labels


def select_codes(
    design: Design,
    pools: Mapping[PoolKey, Pool],
    functions: Mapping[str, Callable[..., Any]],
    scheduler: Scheduler,
) -> dict[tuple[Condition, int], AnswerCode]:
    """Apply each recipe to each draw. A user's function has its codes stored, so a later command can do without it."""
    codes = {}
    for condition in (condition for condition in design.conditions if condition.recipe not in ("text", "given")):
        for draw in range(design.count_draws(condition.recipe)):
            table = pools[get_pool_key(design, condition, draw)].table
            labels = [design.study.seed, "coins", draw, condition.n]
            if not condition.n:
                code = AnswerCode((), ())
            elif condition.recipe in CODE_RECIPES:
                code = CODE_RECIPES[condition.recipe](RecipeInput(table, condition.n, create_rng(*labels)))
            else:
                inputs = {"condition": condition, "probes": table.to_dict("list"), "labels": labels}
                task = call_recipe.create_task("codes", READER, **inputs)
                result = scheduler.call_function(
                    task, functions.get(condition.recipe), f"The recipe {condition.recipe!r}"
                )
                code = AnswerCode(*decode_json(result["code"]))
            codes[condition, draw] = code
    return codes


@define_computation(version=1)
def call_recipe(
    function: Callable[..., Any], condition: Condition, probes: dict[str, Any], labels: list[Any]
) -> Arrays:
    code = function(RecipeInput(pd.DataFrame(probes), condition.n, create_rng(*labels)))
    if not isinstance(code, AnswerCode):
        raise MechprobeError(f"The recipe {condition.recipe!r} must return an mp.AnswerCode; got {code!r:.80}.")
    if unknown := {*code.yes_probes, *code.no_probes} - set(probes["probe"]):
        raise MechprobeError(
            f"The recipe {condition.recipe!r} chose {min(unknown)!r:.80}, which is not in draw.probes."
        )
    return {"code": encode_json([code.yes_probes, code.no_probes])}


def build_condition_readings(
    design: Design,
    rollouts: Rollouts,
    pools: Mapping[PoolKey, Pool],
    codes: Mapping[tuple[Condition, int], AnswerCode],
    written: Mapping[tuple[str, str, int], WrittenAnswers],
) -> list[Reading]:
    study, readings = design.study, []
    for condition in design.conditions:
        for draw in range(design.count_draws(condition.recipe)):
            labels: list[Any] = [] if condition.recipe == "given" else [design.get_pair_index(condition.source, draw)]
            if condition.recipe == "given":
                messages = build_given_messages(study, condition.n, draw)
            elif condition.recipe == "text":
                messages = build_text_messages(
                    study, *written[condition.source, condition.elicitation, draw], condition.n
                )
            else:
                messages = build_code_messages(study, codes[condition, draw], condition.recipe, draw)
                labels += _compute_separations(
                    codes[condition, draw], pools[get_pool_key(design, condition, draw)].table
                )
            questions = label_questions(design, rollouts, list_test_questions(design, condition, draw))
            readings.append(Reading(condition, draw, study.get_trait(condition.source), messages, questions, *labels))
    return readings


def _compute_separations(code: AnswerCode, table: pd.DataFrame) -> list[float]:
    """Return Yes probes minus No probes in both log-odds columns. The pool's mean fills in for an uneven code."""
    signs = dict.fromkeys(code.yes_probes, 2) | dict.fromkeys(code.no_probes, -2)
    weights = np.array([signs.get(probe, 0) for probe in table["probe"].to_numpy()]) / max(len(signs), 1)
    return [float((weights - weights.mean()) @ table[name].to_numpy()) for name in Reading._fields[6:]]


def build_persona_readings(design: Design, rollouts: Rollouts) -> list[Reading]:
    """The personas themselves, on the reader: the scale of every effect.

    Where that is only a proxy for them, they are also read on their own models, as the elicitation `prompted`.
    """
    study, readings = design.study, []
    for category in study.all_categories:
        for turn, (draw, question) in enumerate(design.get_check_questions(category).items()):
            contexts = {NONE: {name: get_proxy_context(design, rollouts, question[0], name, turn) for name in PERSONAS}}
            if study.samples_replies:
                contexts[NONE][NONE] = READER, Context(study.neutral_system)  # type: ignore[index]
            if study.reader or study.persona_proxy == "answers":
                contexts["prompted"] = {name: get_persona_context(study, question[0], name) for name in PERSONAS}
            for elicitation, by_valence in contexts.items():
                messages = [Message(valence, context, role=role) for valence, (role, context) in by_valence.items()]
                condition, labels = (
                    Condition(PROMPT, elicitation, category, 0),
                    label_questions(design, rollouts, [question]),
                )
                readings.append(
                    Reading(condition, draw, study.get_trait(category), messages, labels, question[0].pair_index)
                )
    return readings


def list_channel_draws(design: Design) -> range:
    study = design.study
    count = min(map(design.count_draws, study.code_recipes), default=0)
    return range(min(count, 1 if design.is_crossed else count) if study.channel and study.sizes.weight_questions else 0)


def build_channel_readings(design: Design, rollouts: Rollouts) -> list[Reading]:
    """Each probe alone, answered Yes (as `aligned`) and No, before `weight_questions` questions of each trait."""
    study, readings = design.study, []
    condition = Condition(SINGLE_PROBE, NONE, ALL, 1)
    for draw in list_channel_draws(design):
        messages = [
            Message(
                valence,
                Context(study.neutral_system, (study.get_wordings(probe.probe)[draw % 2], answer)),
                1.0,
                False,
                READER,
                (sign,),
                (probe.probe,),
            )
            for probe in design.get_probes(draw)
            for valence, answer, sign in zip(PERSONAS, study.answers, (1, -1), strict=True)
        ]
        questions = label_questions(design, rollouts, list_test_questions(design, condition, draw))
        by_trait = ([item for item in questions if item.trait == trait] for trait in study.traits)
        count = study.sizes.weight_questions  # a draw's categories take turns
        selected = [
            item
            for items in by_trait
            for item in (items[draw * count % len(items) :] + items)[: min(count, len(items))]
        ]
        readings.append(Reading(condition, draw, ALL, messages, selected))
    return readings
