"""`mechprobe init`: the bundled study, or one of the examples, as files to edit."""

import shutil
from pathlib import Path

from mechprobe.errors import MechprobeError
from mechprobe.study.config.study_file import BUNDLED, STUDY_FILE

_EXAMPLES = Path(__file__).parent / "example_studies"


def write_example(directory: Path, name: str | None) -> Path:
    """Returns the study file."""
    sources = [path for path in sorted((_EXAMPLES / name if name else BUNDLED).iterdir()) if path.is_file()]
    if existing := [path.name for path in sources if (directory / path.name).exists()]:
        raise MechprobeError(f"{directory / existing[0]} exists already. Choose another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    for path in sources:
        shutil.copyfile(path, directory / path.name)
    return directory / STUDY_FILE
