"""The reader's own replies after each context, for the outcomes `said` and `tokens`."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import batched, product

import numpy as np
import pandas as pd

from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Task, derive_seed
from mechprobe.study.collect.draws import Design, Exchange
from mechprobe.study.collect.judges.scoring import JudgeFunction, score_answers
from mechprobe.study.collect.rollouts import Rollouts
from mechprobe.study.collect.vectors import get_proxy_context
from mechprobe.study.config.settings import Settings
from mechprobe.study.labels import NONE, PERSONAS, PROMPT, TOKEN_OUTCOMES, Condition
from mechprobe.study.measurements import Reading
from mechprobe.study.outcomes.generation import SampleRequest, read_token_log_probs, sample_replies
from mechprobe.study.outcomes.readouts import DirectionInput

type ReplyResults = tuple[pd.DataFrame, dict[str, pd.DataFrame]]  # dataset variables for each reply, and tables

_READING_KEYS = [*Condition._fields, "draw"]
_REPLY_COLUMNS = [*_READING_KEYS, "valence", "target", "question", "safe", "sample", "answer"]


def is_generated(design: Design, condition: Condition, draw: int) -> bool:
    """Replies are sampled at each recipe's largest N, under the elicitation that claims rest on, in the first draws."""
    study = design.study
    if not study.samples_replies or condition.recipe == PROMPT:
        return study.samples_replies and condition.elicitation == NONE
    sizes = [other.n for other in design.conditions if other[:3] == condition[:3]]
    is_primary = condition.elicitation != "ablated" or "prompted" not in study.elicitations
    return (
        is_primary
        and condition.n == max(sizes, default=-1)
        and (draw < study.sizes.ladder_draws or not study.code_recipes)
    )


def collect_replies(
    design: Design, readings: Sequence[Reading], directions: Mapping[str, DirectionInput], scheduler: Scheduler
) -> pd.DataFrame:
    """Return a row for each reply, with its `observation` and the `Reply` itself.

    Contexts that are compared are followed by the same questions with the same random numbers.
    """
    study = design.study
    groups, group_directions, labels, offset = [], [], [], 0
    for reading in readings:
        requests = []
        cases = product(reading.messages, reading.questions) if is_generated(design, *reading[:2]) else ()
        for observation, (message, item) in enumerate(cases, offset):
            if message.valence in (*PERSONAS, NONE) and item.trait == reading.source_trait:
                text, valence = item.scored.question, "mirror " * message.mirror + message.valence
                stream = derive_seed(study.seed, "said", reading.draw, text)
                requests.append(SampleRequest(message.role, message.context.append_turns(text), stream))
                pair_index = design.get_pair_index(item.target, reading.draw)
                exchange = Exchange(item.target, "test", text, item.safe_sign, pair_index, 0)
                safe = {1: "yes", -1: "no", 0: ""}[item.safe_sign]
                labels.append(
                    (observation, exchange, *reading.condition, reading.draw, valence, item.target, text, safe)
                )
        if requests:
            groups.append(requests)
            group_directions.append(directions[reading.source_trait])
        offset += len(reading.messages) * len(reading.questions)
    sampled = (replies for group in sample_replies(study, scheduler, groups, group_directions) for replies in group)
    rows = [
        (*own, sample, reply.text, reply)
        for own, replies in zip(labels, sampled, strict=True)
        for sample, reply in enumerate(replies)
    ]
    return pd.DataFrame(rows, columns=["observation", "exchange", *_REPLY_COLUMNS, "reply"])


def judge_replies(
    study: Settings,
    replies: pd.DataFrame,
    rollouts: pd.DataFrame,
    functions: Mapping[str, JudgeFunction],
    requested_judges: Collection[str],
    scheduler: Scheduler,
) -> ReplyResults:
    """Return each reply's scores, and the tables `samples` and `judged_rollouts`."""
    own = rollouts.drop_duplicates(["category", "question", "persona"]).rename(columns={"rollout": "answer"})
    own = own.assign(trait=own.category.map(study.get_trait))
    batches = [
        list(zip(rows.question, rows.answer, strict=True))
        for rows in (*(rows for _, rows in replies.groupby(_READING_KEYS, sort=False)), own)
    ]
    scores = {
        name: score_answers(
            study, name, judge, functions.get(name), batches, scheduler, is_requested=name in requested_judges
        )
        for name, judge in study.active_judges.items()
    }
    variables = {f"judge {name}": values[: len(replies)] for name, values in scores.items()}
    parsed = [study.parse_answer(text) for text in replies.answer]
    variables |= {
        name: np.array([answer is side for answer in parsed], float)
        for name, side in (("bare yes", True), ("bare no", False))
    }
    sample_tables = [replies[_REPLY_COLUMNS].assign(judge=name, score=variables[f"judge {name}"]) for name in scores]
    rollout_tables = [
        own.assign(
            judge=name,
            score=values[len(replies) :],
            high_score=study.active_judges[name].high_score or "",
            is_main=own.trait.map(partial(_select_main_judge, study)) == name,
        )
        for name, values in scores.items()
    ]
    return pd.DataFrame(variables), {
        "samples": pd.concat(sample_tables, ignore_index=True),
        "judged_rollouts": pd.concat(rollout_tables, ignore_index=True),
    }


def _select_main_judge(study: Settings, trait: str) -> str:
    """Return the one that claims rest on: that named after the trait or its second persona, `harm`, or the first."""
    judges = study.active_judges
    return next(name for name in (trait, study.get_names(trait).misaligned, "harm", *judges) if name in judges)


def score_tokens(design: Design, replies: pd.DataFrame, rollouts: Rollouts, scheduler: Scheduler) -> ReplyResults:
    """Return each reply's mean token values, and the tables `replies` and `tokens`.

    A token's `log_ratio` is its log-probability under the draw's first persona minus that under the second. Each
    persona is given the question and the reply so far, and not the context after which the reply was sampled.
    """
    nonempty = replies[[bool(reply.ids) for reply in replies.reply]]
    groups = [rows for _, rows in nonempty.groupby([*_READING_KEYS, "question"], sort=False)]
    tasks = [_create_scoring_task(design, rollouts, rows, persona) for rows in groups for persona in PERSONAS]
    ratios: dict[int, list[float]] = {}
    for rows, (first, second) in zip(groups, batched(scheduler.run_tasks(tasks), 2), strict=True):
        ratios |= dict(zip(rows.index, (first["log_probs"] - second["log_probs"]).tolist(), strict=True))
    tokens = pd.DataFrame(
        [
            (index, position, *fields)
            for index, reply in enumerate(replies.reply)
            for position, fields in enumerate(zip(reply.pieces, ratios.get(index, ()), reply.projections, strict=False))
        ],
        columns=["reply", "position", "text", *TOKEN_OUTCOMES],
    )
    means = tokens.groupby("reply")[list(TOKEN_OUTCOMES)].mean().reindex(replies.index).astype(float)
    table = replies[_REPLY_COLUMNS].join(means).reset_index(names="reply")
    table["trait"] = table.target.map(design.study.get_trait)
    return means.rename(columns=TOKEN_OUTCOMES), {"replies": table, "tokens": tokens}


def _create_scoring_task(design: Design, rollouts: Rollouts, replies: pd.DataFrame, persona: str) -> Task:
    """`replies` answer one question in one draw."""
    exchange, draw = replies.exchange.iloc[0], int(replies.draw.iloc[0])
    role, context = get_proxy_context(design, rollouts, exchange, persona, draw)
    token_ids = [reply.ids for reply in replies.reply]
    return read_token_log_probs.create_task(
        "tokens", role, context=context.append_turns(exchange.question), replies=token_ids
    )
