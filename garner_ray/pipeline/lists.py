"""How a new choice for a list or a table meets the earlier one: an option adds to it, and anything else replaces it."""

import logging
from typing import Any

from garner_ray.settings import Choices

log = logging.getLogger(__name__)


class Added(list[Any]):
    """The entries of a repeatable option such as `--without`, which join the setting's earlier ones."""


def _name(entry: Any) -> str:
    """An entry is a name, a pair of a name and a value, or a table with a `name`."""
    return str(entry["name"] if isinstance(entry, dict) else entry[0] if isinstance(entry, list) else entry)


def _in_words(entry: Any) -> str:
    if isinstance(entry, dict):
        how = ", ".join(f"{key}={value}" for key, value in entry.items() if key != "name" and value is not None)
        return f"{entry['name']} ({how})"
    return "=".join(entry) if isinstance(entry, list) else str(entry)


def _joined(earlier: list[Any], added: list[Any]) -> list[Any]:
    entries = {_name(entry): entry for entry in earlier}
    for entry in added:
        # A layer that gets a new file keeps its choice of columns, which may be there to leave out a label.
        if isinstance(entry, dict) and (old := entries.get(_name(entry))):
            entries[_name(entry)] = old | {key: value for key, value in entry.items() if value is not None}
        else:
            entries[_name(entry)] = entry
    return list(entries.values())


def added_to(earlier: Choices, choices: Choices) -> Choices:
    """`choices`, in which `Added` entries have joined those that `earlier` has for the same setting."""
    return {
        name: _joined(earlier[name] or [], value) if isinstance(value, Added) and name in earlier else value
        for name, value in choices.items()
    }


def log_changes(before: Choices, now: Choices) -> None:
    """Says what each remembered list or table keeps and loses."""
    for name, earlier in before.items():
        if not isinstance(earlier, list) or not earlier or (entries := now.get(name) or []) == earlier:
            continue
        whole = ", ".join(map(_in_words, entries)) or "empty"
        if gone := [entry for entry in earlier if entry not in entries]:
            log.warning(f"{name} no longer has {', '.join(map(_in_words, gone))}. It is now: {whole}")
        else:
            log.info(f"{name} keeps what it had, and is now: {whole}. `--set {name}=` empties it first")
