"""Upgrades a manifest of an earlier release as it is loaded. The stored file is not changed.

Three upgrades need other files, and so cannot be made here: `stages/images/review.py` finds vectors that must be
made again, `stages/train/record.py` finds what a result was made from, and `pipeline/moves.py` finds the sources of a
store that was moved before it had anchors.
"""

from typing import Any


def migrate(manifest: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a manifest's JSON in place, with those that it was made from, and return it."""
    inputs = manifest["inputs"]
    facts = manifest.setdefault("facts", {})
    tables = manifest.get("tables", {})
    match manifest["stage"]:
        case "fetch":
            inputs.setdefault("source", inputs.get("service"))
        case "images":
            if tables.get("watched") is not None or inputs.get("encoder"):  # The photos were encoded, not imported.
                facts.setdefault("revision", 1)
            facts.setdefault("place_packs", [list(range(len(tables["vectors"])))] * len(tables["places"]))
        case "graphs":
            inputs.setdefault("road_vectors", inputs.get("source"))
    for earlier in manifest.get("made_from", {}).values():
        migrate(earlier)
    # A model file counts by its content, and its path was recorded too.
    model = inputs.get("model") or ""
    if model.endswith(".safetensors") or "/" in model:
        inputs["model"] = "a file"
    return manifest
