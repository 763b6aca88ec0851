"""Files of a model directory or a Hub repository. Only "not found" means that a file is absent."""

from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from mechprobe.errors import MechprobeError

# transformers treats these as absent after any failed request, and then falls back to other defaults.
_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def fetch_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """Return the local path of a file in the directory or repository `name`, or None if it has no such file.

    In offline mode the cache counts as the whole repository.
    """
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    is_cached_as_absent = try_to_load_from_cache(name, filename, revision=revision) is _CACHED_NO_EXIST
    if is_cached_as_absent and len(revision or "") == 40:  # a commit, whose files never change
        return None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 or is_cached_as_absent or is_offline_mode():  # a mirror's 404 lacks the Hub's error code
            return None
        if status == 403:
            raise MechprobeError(describe_denied_access(name)) from None
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise MechprobeError(
            f"The Hub did not say whether {name} has {filename}: {cause} Try again later. If the model is fully "
            "downloaded, set HF_HUB_OFFLINE=1."
        ) from None


def describe_denied_access(name: str) -> str:
    return (
        f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login` or set "
        "HF_TOKEN."
    )


def fetch_optional_files(name: str, commit: str | None) -> dict[str, Path]:
    """Download the tokenizer's and the generation config's files, so that transformers finds them in the cache."""
    return {filename: path for filename in _OPTIONAL_FILES if (path := fetch_file(name, filename, commit))}


def get_commit(name: str, directory: Path) -> str | None:
    """Return the commit of a snapshot directory in the cache, or None if `name` is a local directory."""
    return None if Path(name).is_dir() else directory.name
