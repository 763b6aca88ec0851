"""A model's files: its config, tokenizer, revision and needs in memory, all known before its weights are read."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError, safe_open

from mechprobe.engine import get_context_length
from mechprobe.errors import MechprobeError
from mechprobe.models import adapters
from mechprobe.models.adapters import Adapter
from mechprobe.models.hub import describe_denied_access, fetch_file, fetch_optional_files, get_commit
from mechprobe.models.quantization import DEQUANTIZED_METHODS, TensorHeader, require_usable_scales
from mechprobe.text.tokenizer import open_tokenizer

_WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_CONFIG_FILES = ("config.json", "generation_config.json", adapters.CONFIG)
_TEXT_ONLY_TYPES = ("gemma3n",)  # wrappers whose vision tower needs another library
_TEXT_KEY_MAPPING = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


@dataclass(frozen=True)
class Checkpoint:
    base: str  # the hub name or folder of the weights
    folder: Path
    config: Any
    tokenizer: Any
    adapter: Adapter | None = None

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None, adapter: str | Path | None = None) -> Checkpoint:
        """`name` is a model's, or that of an adapter, which names its base."""
        base = str(name)
        tuning = None if adapter is None else open_adapter(adapter)
        with explained(base):
            config_path, named_adapter = _fetch_configs(base, revision)
            if named_adapter:
                _require_only_an_adapter(named_adapter, tuning)
                base, tuning = str(named_adapter.base), named_adapter
        with explained(base):
            if named_adapter:
                config_path, inner_adapter = _fetch_configs(base, named_adapter.base_revision)
                if inner_adapter:
                    raise MechprobeError(
                        f"The base of the adapter {name}, {base}, holds an adapter too. Merge that one."
                    )
            if config_path is None:
                raise FileNotFoundError("found no config.json")
            folder = config_path.parent
            config = transformers.AutoConfig.from_pretrained(
                base, revision=get_commit(base, folder), trust_remote_code=False
            )
            owner, commit = base, get_commit(base, folder)
            files = fetch_optional_files(owner, commit)
            # An adapter that was saved with a tokenizer was trained with that one's template.
            if tuning and fetch_file(tuning.name, "tokenizer_config.json", tuning.pinned):
                owner, commit = tuning.name, tuning.pinned
                files = fetch_optional_files(owner, commit)
            tokenizer = open_tokenizer(owner, commit, files.get("chat_template.json"))
        if config.is_encoder_decoder:
            raise MechprobeError(f"{name} is an encoder-decoder model. mechprobe reads causal language models.")
        if quantisation := getattr(config, "quantization_config", None):
            if (method := quantisation.get("quant_method", "bitsandbytes")) not in DEQUANTIZED_METHODS:
                remedy = f"Use mp.load(unquantised_model, adapter={tuning.name!r})" if tuning else "Load it unquantised"
                raise MechprobeError(
                    f"{base} is quantised with {method}, which mechprobe cannot read exactly. {remedy}."
                )
            quantisation["dequantize"] = True
        return cls(base, folder, config, tokenizer, tuning)

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter else self.base

    @cached_property
    def revision(self) -> str:
        """The hub's commit, or for a folder a digest of its weights and configs. An adapter's comes first."""
        of_base = compute_revision(self.base, self.folder)
        return f"{compute_revision(self.adapter.name, self.adapter.folder)}+{of_base}" if self.adapter else of_base

    @property
    def model_class(self) -> Any:
        named = (self.config.architectures or [""])[0]
        return (
            self._text_only_class
            or getattr(transformers, named, None)
            or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        )

    @cached_property
    def _text_only_class(self) -> Any:
        """The class to load in place of a multimodal wrapper, if any. An adapter needs its training class."""
        if (text_config := self.config.get_text_config()) is self.config:
            return None
        if self.adapter:
            fits_text_class = any(key.startswith("model.layers.") for key in self.adapter.tensor_shapes)
        else:
            fits_text_class = self.config.model_type in _TEXT_ONLY_TYPES
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)] if fits_text_class else None

    def _copy_model_config(self) -> Any:
        config = copy.deepcopy(self.config.get_text_config() if self._text_only_class else self.config)
        if quantization := getattr(self.config, "quantization_config", None):
            config.quantization_config = copy.deepcopy(quantization)
        return config

    @cached_property
    def skeleton(self) -> Any:
        """The model with empty weights and real float32 buffers."""
        with explained(self.name), init_empty_weights(include_buffers=False):
            model = self.model_class(self._copy_model_config())
        model.tie_weights()
        return model

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """That of the matrices in the files, since a config can be wrong. Before they are downloaded, the config's."""
        headers: dict[str, TensorHeader] = {}
        for path in self.folder.glob("*.safetensors"):
            with explained(self.name), safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                headers |= {key: TensorHeader(part.get_dtype(), part.get_shape()) for key, part in slices.items()}
        require_usable_scales(self.base, headers, quantization := getattr(self.config, "quantization_config", None))
        if quantization and quantization["quant_method"] != "mxfp4":
            return torch.float32
        found = {header.dtype for header in headers.values() if len(header.shape) > 1}
        if quantization:  # MXFP4's bytes hold values with two significant bits, times powers of two
            found = found - {"U8"} | {"BF16"}
        named = {"BF16": torch.bfloat16, "F16": torch.float16}.get("".join(found))
        dtype = named if found else self.config.dtype or self.config.get_text_config().dtype
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32

    def download(self) -> Checkpoint:
        """The same checkpoint, with all that loading it needs on disk."""
        with explained(self.base):
            for name in _WEIGHT_FILES:
                if path := fetch_file(self.base, name, self.pinned):
                    shards = json.loads(Path(path).read_bytes())["weight_map"] if name.endswith(".json") else {}
                    for shard in set(shards.values()):
                        fetch_file(self.base, shard, self.pinned)
                    break
            if self.adapter:
                self.adapter.weights_file()
        return replace(self)

    def read_weights(self, dtype: torch.dtype, device_map: Any) -> Any:
        """The transformers model, or a PeftModel around it."""
        model, report = self.model_class.from_pretrained(
            self.base,
            config=self._copy_model_config(),
            key_mapping=_TEXT_KEY_MAPPING if self._text_only_class else None,
            revision=self.pinned,
            dtype=dtype,
            device_map=device_map,
            output_loading_info=True,
            attn_implementation="eager",  # the only one that every architecture gets right, soft-capping included
        )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
            raise MechprobeError(f"{self.base} lacks weights, such as {missing[0]}. Download or save it again.")
        if tuned := sorted(key for key in report["unexpected_keys"] if "lora_" in key):  # it would pass over these
            raise MechprobeError(f"{self.base} has adapter weights among its own, such as {tuned[0]}. Merge them.")
        # Constants such as an embedding's scale are rounded when a model is built in half precision.
        for name, module in self.skeleton.named_modules():
            for key in module._non_persistent_buffers_set:
                exact = module._buffers.get(key)
                buffers = model.get_submodule(name)._buffers
                if exact is not None and (loaded := buffers.get(key)) is not None and loaded.dtype != exact.dtype:
                    buffers[key] = exact.to(loaded.device)
        return self.adapter.attach(model) if self.adapter else model

    @property
    def pinned(self) -> str | None:
        return get_commit(self.base, self.folder)

    @property
    def window(self) -> int | None:
        return get_context_length(self.config.get_text_config())


def open_adapter(name: str | Path) -> Adapter:
    with explained(str(name)):
        if (adapter := Adapter.find(str(name), None)) is None:
            raise MechprobeError(f"{name} is not an adapter: it has no {adapters.CONFIG}.")
    return adapter


def _fetch_configs(name: str, revision: str | None) -> tuple[Path | None, Adapter | None]:
    """Return the path of config.json and the adapter in a directory or repository, both from one commit."""
    path = fetch_file(name, "config.json", revision)
    return path, Adapter.find(name, get_commit(name, path.parent) if path else revision)


def _require_only_an_adapter(adapter: Adapter, other: Adapter | None) -> None:
    if any(fetch_file(adapter.name, file, adapter.pinned) for file in _WEIGHT_FILES):
        raise MechprobeError(
            f"{adapter.name} holds both a model's weights and an adapter, which may be merged into them already. If it "
            "is, delete the adapter's files. If not, move them to a folder of their own, and pass that as adapter=."
        )
    if other:
        raise MechprobeError(f"{adapter.name} is an adapter itself. Load its base with adapter=, or load it alone.")
    if not adapter.base:
        raise MechprobeError(f"The adapter {adapter.name} does not name its base. Use mp.load(base, adapter=...).")


def compute_revision(name: str, directory: Path) -> str:
    """Return the commit of a snapshot from the hub, or a digest of a local directory's weights and configs."""
    if not Path(name).is_dir():
        return directory.name
    digest = hashlib.sha256()
    for path in sorted(directory.iterdir()):
        if path.suffix in (".safetensors", ".bin") or path.name in _CONFIG_FILES:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:32]}"


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns what the hub and transformers raise into one message with the remedy."""
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, NotImplementedError, SafetensorError) as error:
        if isinstance(error, MechprobeError):
            raise
        cause = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise MechprobeError(describe_denied_access(name)) from None
        raise MechprobeError(
            f"Could not load the model {name!r}. Check that it is the name of a causal language model on "
            "huggingface.co (a private or gated one needs HF_TOKEN) or a folder with its config, tokenizer and "
            f"weights. The cause: {cause}"
        ) from None
