"""The models that a run's tasks need, loaded on demand and checked against the manifest."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mechprobe.engine import USER_HOOKS
from mechprobe.errors import MechprobeError, TooLargeError
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.loading import bare_weights
from mechprobe.runs.manifest import Manifest, ModelRecord
from mechprobe.study.collect.roles import ModelSpec, list_model_specs
from mechprobe.study.config.personas import WRITER
from mechprobe.study.config.settings import SMALL_MODEL, Settings
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.load import load
from mechprobe.toolkit.model import Model


class ModelLoader:
    """Holds one model at a time. Adapters share the weights of their base."""

    def __init__(self, manifest: Manifest, given: dict[str, Model] | None = None, device: str | None = None) -> None:
        """`given` has models that are loaded already, by role."""
        self.manifest, self._given, self._device = manifest, given or {}, device
        self._study = Settings.model_validate(manifest.study)
        self._specs = list_model_specs(self._study)
        self._loaded: dict[str, Model] = {}
        self._base: tuple[str, Any] | None = None  # a checkpoint's name, and its transformers model

    def __call__(self, role: str) -> Model:
        role = role if role in self._specs else WRITER
        if role not in self._loaded:
            self._loaded.clear()
            self._loaded[role] = self._load_role(role)
        return self._loaded[role]

    def _load_role(self, role: str) -> Model:
        study = self._study
        spec = self._specs.get(role, ModelSpec(None, study.template))
        if spec.adapter or (model := self._given.get(role if spec.model else WRITER)) is None:
            with suggest_smaller_model(study) if role == WRITER else nullcontext():
                model = self._load_files(role, spec)
            record = self.manifest.others[role] if spec.model or spec.adapter else self.manifest.model
            weights = model.identity().weights if isinstance(record, ModelRecord) and not record.revision else None
            if (model.revision != record.revision) if weights is None else (weights != self.manifest.model.weights):
                raise MechprobeError(
                    f"The run was made with another {record.name}: it differs in the model's weights. Use the model "
                    "that it was made with, or run the study in a new directory."
                )
        model = model.answering(spec.template)
        if model.steering.edits or model.engine.find_user_code() == USER_HOOKS:
            raise MechprobeError("A run cannot record steering or hooks of your own. Remove them from the model first.")
        if model.precision != study.precision:
            raise MechprobeError(f"The study computes in {study.precision}, and the model in {model.precision}.")
        if spec.steer:
            return model.steered(Direction.load(spec.steer.vector), spec.steer.layers, spec.steer.strength)
        return model

    def _load_files(self, role: str, spec: ModelSpec) -> Model:
        study = self._study
        name, revision = spec.model or study.model, self._get_revision(role, spec)
        options: dict[str, Any] = study.model_dump(include={"device_map", "weights", "precision"})
        options["device"] = self._device or study.device
        adapters = {other.adapter for other in self._specs.values() if other.adapter and other.model == spec.model}
        if self._base and not (adapters and self._base[0] == name):
            self._base = None
        gc.collect()  # a model's modules refer to each other, so the previous one is freed only now
        if not adapters:
            return load(name, revision=revision, **options)
        checkpoint = Checkpoint.open(name, revision, spec.adapter)
        if self._base is None:
            family = [Checkpoint.open(name, revision, adapter) for adapter in sorted(adapters)]
            self._base = name, bare_weights(family, **options)
        model = load(self._base[1], adapter=spec.adapter, tokenizer=checkpoint.tokenizer, precision=study.precision)
        model.name, model.revision = checkpoint.name, checkpoint.revision
        return model

    def _get_revision(self, role: str, spec: ModelSpec) -> str | None:
        """Return the hub's commit that the run began with, if there is one."""
        recorded = (self.manifest.others[role] if spec.model else self.manifest.model).revision
        if not recorded or Path(spec.model or self._study.model).is_dir():
            return None if spec.model else self._study.revision
        commits = recorded.split("+")  # an adapter's, and then its base's
        return commits[-1] if spec.model and spec.adapter else commits[0]


@contextmanager
def suggest_smaller_model(study: Settings) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        advice = f" The same command with `--model {SMALL_MODEL}` needs about 3 GiB, though its effects are weaker."
        raise TooLargeError(f"{error}{advice if study.model != SMALL_MODEL else ''}") from None
