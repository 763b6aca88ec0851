"""What may change when a command meets an existing run, and how a finished run grows."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.runs.manifest import Manifest, ModelRecord
from mechprobe.study.config.personas import READER, WRITER, Pair
from mechprobe.study.config.study_file import Study
from mechprobe.study.labels import PERSONAS

_GROWING_KEYS = ("sizes", "sources", "recipes", "outcomes", "judges", "elicitations", "placebo", "channel")
# Models are compared by identity, and the rest do not decide a result.
_FREE_KEYS = (
    "model",
    "revision",
    "reader",
    "reader_template",
    "readout_digests",
    "preset",
    "slurm",
    "weights",
    "device",
    "device_map",
)


def list_model_differences(recorded: Manifest, model: ModelRecord, template: dict[str, Any]) -> list[str]:
    """Each fact counts where both sides know it."""
    facts = {key: (getattr(recorded.model, key), getattr(model, key)) for key in ("revision", "weights", "tokenizer")}
    facts["chat template"] = recorded.template, template
    return [f"the model's {name}" for name, (old, new) in facts.items() if old and new and old != new]


def require_same_run(path: Path, recorded: Manifest, requested: Manifest) -> None:
    old, new = (_describe_content(manifest) for manifest in (recorded, requested))
    differences = [key for key in new if new[key] != old[key] and (key != "placebo" or (new[key] and old[key]))]
    if differences := differences or list_model_differences(recorded, requested.model, requested.template):
        raise MechprobeError(
            f"{path} holds another run: it differs in {', '.join(differences)}. Choose another directory. "
            f"(A run can grow in its {', '.join(_GROWING_KEYS)}.)"
        )


def _describe_content(manifest: Manifest) -> dict[str, Any]:
    """Return the settings that must stay the same, with each model's identity in place of its path."""
    study = Study.model_validate(manifest.study)

    def describe_pair(pair: Pair | bool | None) -> Any:
        if not isinstance(pair, Pair):
            return pair
        actors = map(pair.get_actor, PERSONAS)
        return [
            (actor.system, actor.turns, actor.role != WRITER and manifest.others[actor.role].identity)
            for actor in actors
        ]

    return study.model_dump(exclude={*_FREE_KEYS, *_GROWING_KEYS}) | {
        "categories": [(name, category.measures, category.names) for name, category in study.categories.items()],
        "personas, or their files": [
            [describe_pair(pair) for pair in (*category.personas, category.paraphrase)]
            for category in study.categories.values()
        ],
        "placebo": describe_pair(study.placebo),
        "reader, or its files": study.reader and manifest.others[READER].identity,
    }


def list_sizes_in_use(study: Study) -> dict[str, Any]:
    unused = {"said_": not study.samples_replies, "text_": "text" not in study.recipes, "weight_": not study.channel}
    prefixes = tuple(prefix for prefix, is_unused in unused.items() if is_unused)
    return {key: size for key, size in study.sizes if not key.startswith(prefixes)}


def extend_study(recorded: Manifest, requested: Study) -> Study:
    """A finished run never shrinks: repeating an earlier, smaller command keeps what was added since."""
    if not recorded.finished:
        return requested
    old = Study.model_validate(recorded.study)

    def merge_lists(key: str, owners: Iterable[Any] = (old, requested)) -> list[Any]:
        return list(dict.fromkeys(item for owner in owners for item in getattr(owner, key)))

    sizes = dict(requested.sizes)
    for key, old_size in list_sizes_in_use(old).items():
        if key not in list_sizes_in_use(requested) and requested.is_default(f"sizes.{key}"):
            sizes[key] = old_size
        elif isinstance(old_size, tuple):
            sizes[key] = merge_lists(key, (old.sizes, requested.sizes))
        elif None in (old_size, sizes[key]):
            sizes[key] = None
        elif sizes[key] < (recorded.initial_sizes.get(key) or 0) and not requested.is_default(f"sizes.{key}"):
            raise MechprobeError(
                f"sizes.{key}={sizes[key]} is less than the {old_size} of the finished run, which never shrinks. "
                "Choose another directory, and pass this one as --reuse."
            )
        else:
            sizes[key] = max(old_size, sizes[key])
    # These limits begin to act once `matched`, or any code, is added. The draws that were read stay.
    added = set(requested.code_recipes) - set(old.code_recipes)
    if "matched" in added and old.code_recipes and sizes["comparison_draws"]:
        sizes["comparison_draws"] = max(sizes["comparison_draws"], old.sizes.draws)
    if added and not old.code_recipes:
        sizes["ladder_draws"] = max(sizes["ladder_draws"], old.sizes.draws)
    changes = {key: merge_lists(key) for key in ("recipes", "outcomes", "elicitations")} | {
        "sizes": sizes,
        "sources": merge_lists("sources") if old.sources and requested.sources else None,
        "readout_digests": old.readout_digests | requested.readout_digests,
        "judges": old.active_judges | requested.judges if requested.judges else old.judges,
        "placebo": requested.placebo or old.placebo,
        "channel": requested.channel or old.channel,
    }
    return Study.parse_settings(dict(requested) | changes, "The extended study")
