"""A direction's own file format, and those of other tools, each of which numbers its layers in its own way."""

import io
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mechprobe.atomic import write_atomically
from mechprobe.engine import get_hook_name
from mechprobe.errors import MechprobeError

FORMAT_VERSION = 2
_TEXT_FIELDS = ("site", "position", "sign", "method", "model", "processing", "weights", "tokenizer", "signature")
_TENSOR_FIELDS = ("vectors", "origin", "leading_row")


def serialize_fields(fields: Mapping[str, Any]) -> bytes:
    """Return a safetensors file with the fields of a `Direction`."""
    metadata = {name: fields[name] for name in _TEXT_FIELDS} | {
        "format_version": str(FORMAT_VERSION),
        "hook": get_hook_name(fields["site"], 0).replace("0", "{layer}", 1),
    }
    if fields["has_class_means"] != bool(fields["origin"].any()):
        metadata["has_class_means"] = str(fields["has_class_means"])
    names = [name for name in _TENSOR_FIELDS if fields[name] is not None]
    return save({name: fields[name].clone(memory_format=torch.contiguous_format) for name in names}, metadata)


def deserialize_fields(content: bytes) -> dict[str, Any]:
    with TemporaryDirectory() as directory:  # safetensors reads metadata only from a file
        (path := Path(directory) / "direction.safetensors").write_bytes(content)
        return read_fields(path)


def read_fields(path: str | Path) -> dict[str, Any]:
    """Return the fields of a `Direction` from a file of any released format."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise MechprobeError(
                    f"{path} has format version {metadata['format_version']}, and this mechprobe reads up to "
                    f"{FORMAT_VERSION}. Upgrade mechprobe."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return {name: metadata[name] for name in _TEXT_FIELDS if name in metadata} | {
            "vectors": tensors["vectors"],
            "origin": tensors["origin"],
            "leading_row": tensors.get("leading_row"),
            "has_class_means": metadata.get("has_class_means", str(bool(tensors["origin"].any()))) == "True",
        }
    except (OSError, KeyError, SafetensorError) as error:
        raise MechprobeError(f"{path} is not a direction saved by mechprobe ({error}).") from None


def write_control_vector(vectors: Tensor, path: Path, architecture: str) -> None:
    """llama.cpp adds `direction.l` to the output of block l, counting from zero, and refuses `direction.0`."""
    try:
        import gguf
    except ImportError:
        raise MechprobeError("Writing GGUF needs the gguf package: pip install gguf") from None
    with TemporaryDirectory() as directory:
        writer = gguf.GGUFWriter(temporary_path := Path(directory, "vector.gguf"), "controlvector")
        writer.add_string("controlvector.model_hint", architecture)
        writer.add_int32("controlvector.layer_count", len(vectors) - 1)
        for layer in range(1, len(vectors)):
            writer.add_tensor(f"direction.{layer}", vectors[layer].contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        write_atomically(path, temporary_path.read_bytes())


def write_persona_vector(vectors: Tensor, path: Path) -> None:
    """Rows are numbered like transformers' `hidden_states`, so row 0, the embedding, is zero."""
    torch.save(torch.nn.functional.pad(vectors, (0, 0, 1, 0)), buffer := io.BytesIO())
    write_atomically(path, buffer.getvalue())


def read_tensor(path: Path) -> Tensor:
    """Return the one tensor in a `.pt` file, which may be inside a dict. Unpickling it cannot run code."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, IndexError, KeyError, UnpicklingError) as error:
        raise MechprobeError(f"{path} is not a file with one saved tensor ({str(error)[:80]}).") from None
    entries = content if isinstance(content, dict) else {"": content}
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    if len(tensors) > 1:
        raise MechprobeError(
            f"{path} holds several tensors: {list(tensors)!r:.200}. Pass one [d_model] vector to "
            "mp.Direction.from_vector, or [layer, d_model] vectors to mp.Direction."
        )
    if not tensors or (tensor := next(iter(tensors.values()))).ndim not in (1, 2):
        raise MechprobeError(
            f"{path} must hold one tensor of shape [d_model], [layer, d_model] or [layer + 1, d_model]."
        )
    return tensor
