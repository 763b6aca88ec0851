"""A study's time on this machine."""

import torch

from mechprobe.engine import DTYPES
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.placement import place
from mechprobe.models.speed import Speed
from mechprobe.study.collect.cost import Cost
from mechprobe.study.collect.loader import suggest_smaller_model
from mechprobe.study.collect.roles import ModelRoles
from mechprobe.study.config.settings import Settings
from mechprobe.toolkit.model import Model

STARTUP_SECONDS = 15  # imports, loading, tables and the report


def measure_speed(study: Settings, model: Checkpoint | Model) -> Speed:
    """Raises if the checkpoint does not fit here."""
    if isinstance(model, Checkpoint):
        with suggest_smaller_model(study):
            placement = place(model, study.device, study.device_map, study.precision, study.weights)
        config = model.config.get_text_config()
        weights, d_model, d_vocab = list(model.skeleton.parameters()), config.hidden_size, config.vocab_size
        device, is_half = placement.device, placement.footprint.dtype != torch.float32
    else:
        hooked = model.engine.hooked
        weights, d_model, d_vocab = list(hooked.blocks.parameters()), model.d_model, hooked.cfg.d_vocab
        device, is_half = model.engine.device, any(weight.element_size() < 4 for weight in weights)
    weight_count = sum(weight.numel() for weight in weights if d_vocab not in weight.shape)
    is_upcast = is_half and study.precision == "float32"
    return Speed.measure(weight_count, d_model, d_vocab, device, DTYPES[study.precision], half=is_upcast)


class Timing:
    """Each model's speed here, measured when it is first needed."""

    def __init__(self, model: Checkpoint | Model, roles: ModelRoles) -> None:
        self._model, self._roles = model, roles
        self._speeds: dict[str | None, Speed] = {}

    def get_speed(self, role: str) -> Speed:
        name = self._roles.specs[role].model if role in self._roles.specs else None
        if name not in self._speeds:
            self._speeds[name] = measure_speed(
                self._roles.study, self._roles.checkpoints[role] if name else self._model
            )
        return self._speeds[name]

    def estimate_seconds(self, cost: Cost) -> float:
        """Return the time of the computation alone."""
        return sum(
            self.get_speed(role).seconds(count, cost.sampled_tokens[role]) for role, count in cost.sum_by(1).items()
        )
