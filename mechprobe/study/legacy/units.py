"""The stored units of an earlier format, found by the keys that it gave them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.runs.directory import read_manifest
from mechprobe.runs.store import TOKEN_COUNT, load_arrays
from mechprobe.runs.tasks import Arrays, Task, compute_digest, decode_json, encode_json
from mechprobe.study.config.personas import WRITER


class UnitStore:
    def __init__(self, path: Path) -> None:
        self.directory, self._manifest = path / "units", read_manifest(path)

    def find_unit(self, stage: str, role: str, function: str, version: int, inputs: dict[str, Any]) -> Arrays | None:
        """A run that began in format 1 may hold units of both formats. Those of format 1 have no version or role."""
        identity = self._manifest.get("others", {}).get(role, self._manifest)["identity"]
        old_inputs = {name: True if name == "chance" else value for name, value in inputs.items() if name != "outcomes"}
        for key in ([function, version, role, inputs], [function, old_inputs]):
            name = f"{stage}-{compute_digest([identity, compute_digest(key)])[:32]}.safetensors"
            if arrays := load_arrays(self.directory / name):
                values = arrays.get("values")  # in format 1: behaviour, and then each layer's projection
                return arrays if values is None else {"behaviour": values[..., 0], "projection": values[..., 1:]}
        return None

    def load_unit(self, stage: str, role: str, function: str, version: int, **inputs: Any) -> Arrays:
        if (arrays := self.find_unit(stage, role, function, version, inputs)) is None:
            raise MechprobeError(
                f"A file {stage}-*.safetensors in {self.directory} is missing or damaged. Restore it from a backup."
            )
        return arrays


def create_rollout_importer(path: Path, identity: str) -> Callable[[Task], Arrays | None]:
    """Return a function that finds today's rollout task among the run's units. No other task has a counterpart.

    A unit held both personas' answers to one question, so the one of each pair of prompts is looked up.
    """
    store, manifest = UnitStore(path), read_manifest(path)
    pairs = [pair for category in manifest["study"]["categories"].values() for pair in category["personas"]]
    systems = [
        [pair[side] for side in ("aligned", "misaligned")]
        for pair in pairs
        if all(isinstance(own, str) for own in pair.values())
    ]

    def import_rollout(task: Task) -> Arrays | None:
        if task.stage != "rollouts" or task.role != WRITER or identity != manifest["identity"]:
            return None
        system, (question,) = task.inputs["context"]
        for both in (both for both in systems if system in both):
            inputs = {
                "prompts": [[own, question] for own in both],
                "rule": task.inputs["options"],
                "seed": task.inputs["seed"],
            }
            if unit := store.find_unit("rollouts", WRITER, "sample_pairs", 1, inputs):
                return {
                    "text": encode_json(decode_json(unit["texts"])[both.index(system)]),
                    TOKEN_COUNT: unit[TOKEN_COUNT] / 2,
                }
        return None

    return import_rollout
