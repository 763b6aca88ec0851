"""What mechprobe raises for problems that a user can fix."""

from collections.abc import Sequence
from typing import Any


class MechprobeError(ValueError):
    """A `ValueError` that says what was wrong, where, and what to do. The command line prints it with no traceback."""


class NotFiniteError(MechprobeError):
    """The model's activations are infinite or NaN on some `prompts`. A read's `results` are right for the others."""

    def __init__(self, first: str, prompts: Sequence[int] = (), results: Any = None) -> None:
        others = f", and on {len(prompts) - 1} more" if len(prompts) > 1 else ""
        super().__init__(
            f"The model's activations are infinite or NaN on {first}{others}. Check the weights that it uses, such as "
            "its tokens' embeddings, and the strength of any steering."
        )
        self.prompts = list(prompts)
        self.results = results


class TooLargeError(MechprobeError):
    """A model's weights do not fit in the memory that is free."""


class DeviceError(MechprobeError):
    """An accelerator does not compute what the CPU does."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} Update torch and the GPU's driver, or load with device='cpu'.")
        self.finding = finding
