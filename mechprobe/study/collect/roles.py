"""The models of a study beside its own: another reader, judges, and personas that are more than a prompt."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mechprobe.errors import MechprobeError
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.identity import tokenizer_digest
from mechprobe.runs.manifest import RoleRecord
from mechprobe.runs.tasks import compute_digest
from mechprobe.study.config.personas import READER, WRITER, Steer
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import build_chat
from mechprobe.study.outcomes.readouts import DirectionInput
from mechprobe.text.chat import Renderer
from mechprobe.text.template import PINNED_DATE, Template, as_turns
from mechprobe.toolkit.directions.direction import Direction


class ModelSpec(NamedTuple):
    """The model of a role. Without `model`, it is built on the study's own."""

    model: str | None
    template: Mapping[str, Any]
    adapter: str | None = None
    steer: Steer | None = None

    def __str__(self) -> str:
        parts = [
            self.model,
            self.adapter and f"the adapter {self.adapter}",
            self.steer and f"the vector {self.steer.vector}",
        ]
        return " with ".join(str(part) for part in parts if part)


def list_model_specs(study: Settings) -> dict[str, ModelSpec]:
    """Return them by role. Every other role is the study's model as it is."""
    specs = {
        actor.role: ModelSpec(actor.model, {} if actor.model else study.template, actor.adapter, actor.steer)
        for actor in study.actors
        if actor.role != WRITER
    }
    if study.reader:
        specs[READER] = ModelSpec(study.reader, study.reader_template)
    judges = study.active_judges.values()
    return specs | {judge.role: ModelSpec(judge.local_model, {}) for judge in judges if judge.local_model}


def describe_rendering(study: Settings, template: Template) -> dict[str, Any]:
    """Return what the manifest records of a chat template."""
    return {
        "source": template.source,
        "options": template.options,
        "date": PINNED_DATE.date().isoformat(),
        "without_persona": template.prompt(as_turns(build_chat(study.neutral_system, ["{question}"]))),
        "with_persona": template.prompt(as_turns(build_chat("{persona}", ["{question}"]))),
        "closes_thought": template.closes_thought,
    }


def compute_model_identity(study: Settings, weights: str | None, template: Template) -> str:
    """`weights` is a checkpoint's revision, or the digest of a model in memory."""
    rendering = describe_rendering(study, template)
    return compute_digest([weights, tokenizer_digest(template.tokenizer), rendering, study.precision])


class ModelRoles:
    """What is known of those models before their weights are read."""

    def __init__(self, study: Settings) -> None:
        self.study = study
        self.specs = list_model_specs(study)

    @cached_property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """For each role that has files of its own."""
        return {
            role: Checkpoint.open(
                spec.model or self.study.model, None if spec.model else self.study.revision, spec.adapter
            )
            for role, spec in self.specs.items()
            if spec.model or spec.adapter
        }

    @cached_property
    def renderers(self) -> dict[str, Renderer]:
        return {
            role: Renderer(Template(checkpoint.tokenizer, self.specs[role].template, may_think=False))
            for role, checkpoint in self.checkpoints.items()
        }

    def list_renderers(self) -> list[tuple[Renderer, int | None]]:
        """Return each of those models' renderer, with the length of its context window."""
        return [(self.renderers[role], checkpoint.window) for role, checkpoint in self.checkpoints.items()]

    def build_records(self, study_identity: str) -> dict[str, RoleRecord]:
        """An identity depends on content alone, so a model may be moved or renamed."""
        records = {}
        for role, spec in self.specs.items():
            identity, revision = study_identity, None
            if role in self.checkpoints:
                revision = self.checkpoints[role].revision
                identity = compute_model_identity(self.study, revision, self.renderers[role].template)
            if spec.steer:
                direction = Direction.load(Path(spec.steer.vector))
                layer_count = len(direction.vectors)
                if not all(-layer_count <= layer < layer_count for layer in np.atleast_1d(spec.steer.layers)):
                    raise MechprobeError(
                        f"steer.layers={spec.steer.layers} must be below {layer_count}, the vector's layer count."
                    )
                steering = [DirectionInput(direction), direction.site, spec.steer.layers, spec.steer.strength]
                identity = compute_digest([identity, steering])
            records[role] = RoleRecord(name=str(spec), revision=revision, identity=identity)
        return records
