"""The manifest and the stored claims of an earlier format, in today's terms."""

from pathlib import Path
from typing import Any

import pandas as pd

from mechprobe.runs.manifest import Manifest
from mechprobe.study.analysis.claims import CLAIMS
from mechprobe.study.config.key_errors import REMOVED_KEYS

_TEXT_COLUMNS = """recipe elicitation source target category valence part safe split persona question rollout probe form
aligned_answer claim verdict note readout span along cause component sentence mirror_probe mirror_answer
misaligned_answer answer judge higher trait first second rung targets outcome lean aligned_name misaligned_name
favoured""".split()  # noqa: SIM905
_FORMAT_1_TABLES = """claims behaviour projection behaviour_parts projection_parts probes detector cells codes vector
personas rollouts rounding influence influence_layers positions influence_fit agreement shares topic topic_factors flips
settling explained conclusions flip_checks steps cross causes patch_spans patch_heads patch_along""".split()  # noqa: SIM905
_SCOPE = "this run's one code, from these persona prompts and probes"


def migrate_manifest(path: Path, content: dict[str, Any]) -> Manifest:
    """Keys that a run may lack get the values that it was computed with."""
    study = {"design": "crossed", "ranking": "d", "outcomes": ["behaviour", "projection"]} | content["study"]
    sizes = {"random_every": 2, "check_questions": 20_000, "weight_questions": 0} | content["study"]["sizes"]
    study = {key: value for key, value in study.items() if key not in REMOVED_KEYS}
    study["sizes"] = {key: size for key, size in sizes.items() if f"sizes.{key}" not in REMOVED_KEYS}
    checksums, model, template = content.get("tables", {}), content["model"], content["template"]
    if content["format_version"] == 1:  # it listed no tables, and told models apart in its own way
        checksums = dict.fromkeys(name for name in _FORMAT_1_TABLES if (path / "tables" / f"{name}.csv").exists())
        model, template = model | {"weights": None}, template | {"options": {}, "closes_thought": False}
    tables = {name: {"checksum": checksum, "text_columns": _TEXT_COLUMNS} for name, checksum in checksums.items()}
    return Manifest.model_validate(content | {"study": study, "tables": tables, "model": model, "template": template})


def migrate_claims(claims: pd.DataFrame, trait: str) -> pd.DataFrame:
    """Add what a report shows of a claim: its id, its share's interval, and the scope that it really has."""
    patterns = {claim.claim_id: claim.wording.replace("{favoured}", ".*").replace("{trait}", ".*") for claim in CLAIMS}
    claims = claims.assign(claim_id="", trait=trait, share=claims.get("share", float("nan")))
    for claim_id, pattern in patterns.items():
        claims.loc[claims.claim.str.fullmatch(pattern), "claim_id"] = claim_id
    scale = claims.share / claims.effect
    scope = claims.recipe.map(
        lambda recipe: "these persona prompts and probes" if recipe in ("", "text", "given") else _SCOPE
    )
    ends = pd.concat([claims.ci_low * scale, claims.ci_high * scale], axis=1)
    return claims.assign(share_low=ends.min(axis=1), share_high=ends.max(axis=1), holds_for=scope)
