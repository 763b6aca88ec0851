"""The table [slurm] of a study file."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from mechprobe.study.config.fields import Frozen


def _require_plain_word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@/+=-]*", text):  # it stands in a job script
        raise ValueError("use only letters, digits and . , : @ / + = -")
    return text


def _require_option_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z_-]*", name):
        raise ValueError("give an option's long name without the dashes before it, as in mail-type")
    if name in ("array", "output", "error", "wrap", "parsable"):
        raise ValueError("mechprobe sets this option itself")
    return name


SlurmWord = Annotated[str, AfterValidator(_require_plain_word)]


class Slurm(Frozen):
    partition: SlurmWord | None = None
    jobs: int = Field(default=4, ge=1, le=1000)
    gpus: int = Field(default=1, ge=0)
    cpus: int = Field(default=4, ge=1)
    minutes: int = Field(default=240, ge=1)
    memory: SlurmWord | None = None
    account: SlurmWord | None = None
    qos: SlurmWord | None = None
    gres: SlurmWord | None = None
    constraint: Annotated[str, Field(pattern=r"^[\w.,:@/+=&|*()\[\]-]+$")] | None = None
    options: dict[Annotated[str, AfterValidator(_require_option_name)], bool | int | SlurmWord] = Field(
        default_factory=dict
    )

    @property
    def uses_gpus(self) -> bool:
        return self.gpus > 0 or "gpu" in (self.gres or "")

    def build_sbatch_options(self) -> dict[str, Any]:
        options = {
            "job-name": "mechprobe",
            "array": f"0-{self.jobs - 1}",
            "time": self.minutes,
            "cpus-per-task": self.cpus,
            "gpus-per-node": None if "gpu" in (self.gres or "") else self.gpus or None,
            "mem": self.memory,
            **self.model_dump(include={"partition", "account", "qos", "gres", "constraint"}),
        } | {name.replace("_", "-"): value for name, value in self.options.items()}
        return {name: value for name, value in options.items() if value is not False and value not in (None, "")}
