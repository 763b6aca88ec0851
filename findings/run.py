"""Run the studies behind docs/findings.md on one model. Repeat the command to resume.

python findings/run.py MODEL OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from heads import analyse_heads

import mechprobe as mp

# Each changes `study.toml` for one question, reads only the recipe `balanced`, and reuses the main run's tasks.
FOLLOW_UPS = {
    "length": {"sizes": {"draws": 5, "n": [2, 4, 8]}},
    "ablation": {"sizes": {"draws": 5}, "elicitations": ["prompted", "ablated"]},
    "style": {"sizes": {"draws": 5}, "placebo": True},
    "replies": {"sizes": {"draws": 5, "check_questions": 8}, "outcomes": ["said"], "judges": ["harm"]},
}


def run_studies(model_name: str, output_directory: Path) -> None:
    study = mp.Study.load(Path(__file__).with_name("study.toml"), model=model_name)
    model = mp.load(model_name, weights="half")
    main = mp.run_study(study, output_directory / "main", model=model)
    if "explained" not in main.tables:
        main.explain(model=model, recipe="balanced")
    for name, changes in FOLLOW_UPS.items():
        follow_up = study.replace(recipes=["balanced"], **changes)
        mp.run_study(follow_up, output_directory / name, model=model, reuse=main.path)
    if not (output_directory / "head_ablation.csv").exists():
        for name, table in analyse_heads(model, main).items():
            table.to_csv(output_directory / f"{name}.csv", index=False)


if __name__ == "__main__":
    run_studies(sys.argv[1], Path(sys.argv[2]))
