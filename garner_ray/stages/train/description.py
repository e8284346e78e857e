"""Says how a result was trained, for summaries and `status`."""

from typing import Any

from garner_ray.store.manifest import Receipt


def is_untrained(made: Receipt) -> bool:
    """Whether the model's weights are those that it had before its first step."""
    counts = made.counts
    # Earlier releases counted the weights from before the first step as step 1, or as 0 if there was a validation set.
    if "best_step" in counts and counts["best_step"] <= 1 < counts["steps"]:
        return True
    return counts.get("kept_step", counts.get("steps")) == 0 or bool(made.facts["model"].get("is_untrained"))


def _in_words(made: Receipt) -> str:
    card = made.facts["model"]
    counts = made.counts
    if "steps" not in counts:
        if made.facts.get("kept_since"):
            return "nothing trained: the city's model was kept"
        if made.facts.get("settings", {}).get("train.model"):
            return f"nothing trained: the model is that of {', '.join(card['cities'])}"
        return "nothing trained: the network is used as it is"
    if not counts["steps"]:
        return "nothing trained: 0 steps"
    workers = counts.get("workers", 1)
    text = f"{counts['steps']:,} steps on {workers} worker{'' if workers == 1 else 's'}"
    if is_untrained(made):
        return f"{text}, but the weights from before the first had the lowest loss, so the model is untrained"
    if "kept_step" in counts:
        text += f", kept step {counts['kept_step']:,}"
    return f"{text}, loss {counts['best_loss']:.4f}"


def describe_training(made: Receipt) -> dict[str, Any]:
    """Return the recipe, workers and steps that made a result, whether it trained, and a summary in words."""
    steps = made.counts.get("steps", 0)
    return {
        "recipe": made.facts["model"]["recipe"],
        "trained": bool(steps) and not is_untrained(made),
        "workers": made.counts.get("workers", 1) if steps else 0,
        "steps": steps,
        "kept_step": made.counts.get("kept_step"),
        "training": _in_words(made),
    }
