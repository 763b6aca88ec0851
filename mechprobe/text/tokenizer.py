"""A model's tokenizer, as its makers meant it."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Regex, pre_tokenizers

# How Mistral's Tekken splits text, from the config of its own tokenizer files.
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_SIZE = 131_072


def open_tokenizer(name: str, revision: str | None, processor_template: Path | None = None) -> Any:
    """`processor_template` is the chat_template.json of a multimodal model, which only its processor reads."""
    # mistral-common's backend would read control tokens as text and give no offsets.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=False, mistral_format=False
    )
    if not tokenizer.chat_template and processor_template:
        tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    return with_makers_rules(tokenizer)


def with_makers_rules(tokenizer: Any) -> Any:
    """The tokenizer, or a corrected copy of a Tekken that was published with another model's pattern.

    transformers' `fix_mistral_regex` goes by the hub's tags and a config's version, and so misses fine-tunes.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or [backend.id_to_token(i) for i in (1, 2, 3)] != ["<s>", "</s>", "[INST]"]:
        return tokenizer
    if len(tokenizer) < _TEKKEN_SIZE or json.dumps(_TEKKEN_PATTERN).encode() in backend.pre_tokenizer.__getstate__():
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    split = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return tokenizer


def copy_for_bridge(tokenizer: Any) -> Any:
    """TransformerLens changes the tokenizer that it gets, and fetches another by name if that one adds no BOS."""
    copied = copy.deepcopy(tokenizer)
    if copied.bos_token is not None:
        with suppress(ValueError):  # a BOS with a colon in it cannot be added this way
            copied.add_bos_token = copied.init_kwargs["add_bos_token"] = True
    return copied
