"""The memory that a pass takes. Plans and batch sizes both come from here."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from mechprobe.engine.bridge.protocol import LensConfig
from mechprobe.engine.config import EngineConfig

MAX_SIBLINGS = 16  # answers that share one copy of their prompt's keys; each also scores the others' masked keys
SELF_TEST_TOKENS = 512  # on which kernels are tested
_FLOAT_BYTES = 4
_LOGIT_COPIES = 4  # arrays the size of the logits that are held while a token is drawn, rounded up


def get_vocabulary_block_size(device: torch.device, row_count: int, d_model: int) -> int:
    """Return how many vocabulary entries are unembedded together. On a CPU the logits then stay in the cache."""
    if device.type == "cpu":
        return max(2**20 // row_count // 256, 1) * 256
    return max(2**26 // max(row_count, d_model) // 256, 1) * 256


@dataclass(frozen=True)
class ModelShape:
    n_layers: int
    d_model: int
    d_keys: int  # of all key heads together
    d_mlp: int
    d_vocab: int

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """From the transformers config of a language model."""
        configs = getattr(config, "per_layer_config", None) if getattr(config, "is_heterogeneous", False) else [config]
        d_keys = d_mlp = 0
        for layer in configs or ():  # the largest layer's sizes
            heads = getattr(layer, "num_attention_heads", None) or 1
            d_head = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            d_keys = max(d_keys, int(np.max(getattr(layer, "num_key_value_heads", None) or heads)) * d_head)
            d_mlp = max(d_mlp, int(np.max(getattr(layer, "intermediate_size", None) or 4 * layer.hidden_size)))
        return cls(config.num_hidden_layers, config.hidden_size, d_keys, d_mlp, config.vocab_size)

    @classmethod
    def from_lens_config(cls, cfg: LensConfig) -> Self:
        d_keys = (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        return cls(cfg.n_layers, cfg.d_model, d_keys, cfg.d_mlp or 4 * cfg.d_model, cfg.d_vocab)

    @property
    def slot_bytes(self) -> int:
        """One token's keys and values."""
        return 2 * _FLOAT_BYTES * self.n_layers * self.d_keys

    def estimate_read_bytes(self, device: torch.device, pass_size: int, length: int) -> int:
        """Return the memory beside the weights that is needed to score sequences of up to that length."""
        keys = length + min(pass_size, EngineConfig.create(device).tile_size)
        block = min(self.d_vocab, get_vocabulary_block_size(device, pass_size, self.d_model))
        layer_values = pass_size * self._layer_values + self.d_mlp * self.d_model
        unembedding = pass_size * (2 * self.d_model + block) + block * self.d_model
        return self.slot_bytes * keys + _FLOAT_BYTES * (pass_size * keys + max(layer_values, unembedding))

    def estimate_sampling_bytes(
        self, prompt_count: int, length: int, samples: int, max_tokens: int, pass_size: int
    ) -> int:
        """Return the memory beside the weights for a batch of `samples` answers to each prompt."""
        cache = self.slot_bytes * prompt_count * (length + samples * max_tokens)
        prefill = self.slot_bytes * prompt_count * length
        working = _FLOAT_BYTES * min(pass_size, prompt_count * length) * self._layer_values
        drawing = _FLOAT_BYTES * prompt_count * samples * max(self._layer_values, _LOGIT_COPIES * self.d_vocab)
        return max(prefill + working, prefill + cache, cache + drawing) + _FLOAT_BYTES * self.d_mlp * self.d_model

    @property
    def _layer_values(self) -> int:
        """For each token, at the peak of a gated MLP."""
        return 3 * self.d_mlp + 4 * self.d_model
