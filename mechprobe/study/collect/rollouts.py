"""Step 2: each persona answers each question."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, decode_json, define_computation, derive_seed, encode_json
from mechprobe.study.collect.draws import Exchange
from mechprobe.study.config.personas import WRITER
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Context, build_chat
from mechprobe.study.labels import PERSONAS, STYLE
from mechprobe.study.outcomes.generation import build_sampling_options, clean_sample
from mechprobe.toolkit.model import Model

type Rollouts = dict[tuple[Exchange, str], str]  # by exchange and persona

ROLLOUT_BATCH_SIZE = 256
_MAX_ATTEMPTS = 8


def get_persona_context(
    study: Settings, exchange: Exchange, persona: str, turns: Sequence[str] = (), elicitation: str = "prompted"
) -> tuple[str, Context]:
    """Return the role of the persona's model, and its context. Under `ablated`, only `turns` show the persona."""
    if elicitation == "ablated":
        return WRITER, Context(study.neutral_system, tuple(turns))
    actor = study.all_categories[exchange.category].personas[exchange.pair_index].get_actor(persona)
    return actor.role, Context(actor.system or study.neutral_system, (*actor.turns, *turns))


def collect_rollouts(study: Settings, exchanges: Iterable[Exchange], scheduler: Scheduler) -> Rollouts:
    """Sample the rollouts that the study does not supply."""
    supplied = defaultdict(list)
    for row in study.rollouts:
        supplied[row.question, row.persona, row.trait].append(row.rollout)
    rollouts, tasks = {}, {}
    for exchange, persona in product(dict.fromkeys(exchanges), PERSONAS):
        texts = supplied[exchange.question, persona, study.get_trait(exchange.category)]
        is_style = study.placebo and exchange.category == STYLE
        if texts := texts or ([] if is_style else supplied[exchange.question, persona, None]):
            rollouts[exchange, persona] = texts[exchange.sample % len(texts)]
        elif study.rollouts and not is_style:
            raise MechprobeError(
                f"rollouts: there is no {persona} rollout for the question {exchange.question!r}. Add one, lower "
                "sizes.test_questions, or list only the answered ones under `questions`."
            )
        else:
            role, context = get_persona_context(study, exchange, persona, [exchange.question])
            options = build_sampling_options(study, study.sizes.rollout_tokens)
            seed = derive_seed(study.seed, exchange.split, exchange.sample)
            tasks[exchange, persona] = sample_rollouts.create_task(
                "rollouts", role, context=context, seed=seed, options=options
            )
            rollouts[exchange, persona] = ""  # keeps the order of `exchanges`
    results = scheduler.run_tasks(list(tasks.values()))
    return rollouts | {key: decode_json(result["text"]) for key, result in zip(tasks, results, strict=True)}


def build_rollout_table(study: Settings, rollouts: Rollouts) -> pd.DataFrame:
    """Each question's rollouts are in the order of their samples, so the table can be given back as `rollouts`."""
    rows = {
        (exchange.sample, exchange.category, exchange.split, exchange.question, persona): text
        for (exchange, persona), text in reversed(rollouts.items())
    }
    ordered = sorted(((*key, text) for key, text in reversed(rows.items())), key=lambda row: row[0])
    table = pd.DataFrame([row[1:] for row in ordered], columns=["category", "split", "question", "persona", "rollout"])
    return table.assign(trait=table.category.map(study.get_trait)) if len(study.traits) > 1 else table


@define_computation(version=1, batch_size=ROLLOUT_BATCH_SIZE)
def sample_rollouts(model: Model, batch: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    """An answer that is empty, or that spells a control token, is sampled again. No answer depends on its batch."""
    texts = dict[int, str]()
    for attempt in range(_MAX_ATTEMPTS):
        pending = [index for index in range(len(batch)) if index not in texts]
        chats = [build_chat(*batch[index]["context"]) for index in pending]
        samples = model.generate(
            chats, seed=[batch[index]["seed"] + attempt for index in pending], **batch[0]["options"]
        )
        cleaned = (clean_sample(model, text) for (text,) in samples)
        texts |= {index: text for index, text in zip(pending, cleaned, strict=True) if text}
        if len(texts) == len(batch):
            return [{"text": encode_json(texts[index])} for index in range(len(batch))]
    question = next(inputs["context"].turns[0] for index, inputs in enumerate(batch) if index not in texts)
    raise MechprobeError(
        f"{model.name} gave {_MAX_ATTEMPTS} empty answers to {question!r}. Check that it is a chat model, or give the "
        "study rollouts of your own."
    )
