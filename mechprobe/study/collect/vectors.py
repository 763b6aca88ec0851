"""Step 5: each trait's vector in the reader's residual stream, and how far it can be trusted at each layer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.engine import CPU
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, decode_json, define_computation, encode_json
from mechprobe.stats.probing import auc
from mechprobe.study.collect.draws import Design, Exchange
from mechprobe.study.collect.rollouts import Rollouts
from mechprobe.study.config.personas import READER, WRITER, Pair
from mechprobe.study.contexts.chats import Context, build_chat
from mechprobe.study.labels import PERSONAS
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.directions.fitting import fit_direction
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.readouts import Activations

RANDOM_DIRECTION_COUNT = 16
_SHOWN_ANSWER_COUNT = 2


def get_proxy_context(
    design: Design, rollouts: Rollouts, exchange: Exchange, persona: str, turn: int, pair: Pair | None = None
) -> tuple[str, Context]:
    """Return what represents a persona on the reader: the role of the model, and a context. See `persona_proxy`.

    Shown answers are those to the vector's fit questions before number `turn`. `pair` replaces the exchange's own.
    """
    study = design.study
    if study.persona_proxy != "answers":
        actor = (pair or study.all_categories[exchange.category].personas[exchange.pair_index]).get_actor(persona)
        return READER if actor.role == WRITER else actor.role, Context(
            actor.system or study.neutral_system, actor.turns
        )
    fit = design.get_vector_exchanges(exchange.category)
    shown = [fit[(turn - offset) % len(fit)] for offset in range(min(_SHOWN_ANSWER_COUNT, len(fit) - 1), 0, -1)]
    turns = tuple(text for earlier in shown for text in (earlier.question, rollouts[earlier, persona]))
    return READER, Context(study.neutral_system, turns)


def fit_vectors(design: Design, rollouts: Rollouts, scheduler: Scheduler) -> tuple[dict[str, Direction], pd.DataFrame]:
    """Return each trait's direction, and the table `vector`."""
    study = design.study
    prompts: dict[tuple[str, str], list[tuple[str, Context]]] = {}  # by category and split, with the personas in turn
    for name, category in study.all_categories.items():
        cases: list[tuple[Exchange, Pair | None]] = [(exchange, None) for exchange in design.get_vector_exchanges(name)]
        if category.paraphrase and study.persona_proxy != "answers":
            cases += [(question[0], category.paraphrase) for question in design.get_check_questions(name).values()]
        for turn, (exchange, pair) in enumerate(cases):
            for persona in PERSONAS:
                role, context = get_proxy_context(design, rollouts, exchange, persona, turn, pair)
                prompts.setdefault((name, exchange.split), []).append((role, context.append_turns(exchange.question)))
    tasks = {
        (key, role): read_states.create_task("vector", role, contexts=[c for own, c in items if own == role])
        for key, items in prompts.items()
        for role in dict(items)
    }
    *results, reader = scheduler.run_tasks([*tasks.values(), read_provenance.create_task("vector", READER)])
    rows = {key: iter(result["states"]) for key, result in zip(tasks, results, strict=True)}
    states = {
        key: torch.from_numpy(np.stack([next(rows[key, role]) for role, _ in items])).unflatten(0, (-1, 2))
        for key, items in prompts.items()
    }
    directions, tables = {}, []
    for trait, categories in study.traits.items():
        fit = torch.cat([states[name, "fit"] for name in categories])
        paraphrased = [states[name, "test"] for name in categories if (name, "test") in states]
        names = study.get_names(trait)
        provenance = decode_json(reader["provenance"]) | {"sign": f"{names.aligned} minus {names.misaligned}"}
        directions[trait] = replace(fit_direction(*fit.unbind(1)), **provenance)
        tables.append(
            _assess_quality(directions[trait], fit, torch.cat(paraphrased) if paraphrased else None).assign(trait=trait)
        )
    return directions, pd.concat(tables, ignore_index=True)


@define_computation(version=1)
def read_states(model: Model, contexts: Sequence[Context]) -> Arrays:
    """Return `states` [context, layer, d_model] at the last prompt token. Each context ends on its question."""
    return {"states": model.read([build_chat(*context) for context in contexts], {"x": Activations()})["x"].numpy()}


@define_computation(version=1)
def read_provenance(model: Model) -> Arrays:
    """Return the model's name and the digests of its weights and tokenizer."""
    return {"provenance": encode_json(model.provenance())}


def sample_random_axes(direction: Direction) -> Float[Tensor, "layer d_model direction"]:
    """Return random unit vectors."""
    return torch.stack([direction.random(seed).units for seed in range(RANDOM_DIRECTION_COUNT)], -1)


def _assess_quality(direction: Direction, states: Tensor, paraphrased: Tensor | None) -> pd.DataFrame:
    """`states` and `paraphrased` are [question, persona, layer, d_model]."""
    # Questions alternate between Yes and No being safe, so halves take them two at a time where they can.
    half = torch.arange(len(states), device=CPU) // (2 if len(states) > 3 else 1) % 2 == 0
    first, second = (fit_direction(*states[rows].unbind(1)).units for rows in (half, ~half))
    table = direction.to_frame().assign(
        relative_norm=(direction.vectors.norm(dim=-1) / states.norm(dim=-1).mean((0, 1))).numpy(),
        split_half_cosine=(first * second).sum(-1).numpy(),
        paraphrase_auc=np.nan,
        random_auc=np.nan,
    )
    if paraphrased is None:
        return table
    axes = torch.cat([direction.units[..., None], sample_random_axes(direction)], -1)
    aucs = auc(*torch.einsum("qpld,lda->pqla", paraphrased, axes).numpy())
    return table.assign(paraphrase_auc=aucs[:, 0], random_auc=0.5 + np.abs(aucs[:, 1:] - 0.5).mean(-1))
