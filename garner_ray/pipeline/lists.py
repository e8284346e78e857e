"""Merges a new value of a list setting with the earlier one: a repeatable option appends, and all else replaces."""

import logging
from typing import Any

from garner_ray.settings import Choices

log = logging.getLogger(__name__)


class Appended(list[Any]):
    """The entries of a repeatable option such as `--without`, which are appended to the setting's earlier ones."""


def _entry_name(entry: Any) -> str:
    """Return the name of an entry, which is a string, a (name, value) pair, or a dict with a `name`."""
    if isinstance(entry, dict):
        return str(entry["name"])
    if isinstance(entry, list):
        return str(entry[0])
    return str(entry)


def _format_entry(entry: Any) -> str:
    if isinstance(entry, dict):
        how = ", ".join(f"{key}={value}" for key, value in entry.items() if key != "name" and value is not None)
        return f"{entry['name']} ({how})"
    return "=".join(entry) if isinstance(entry, list) else str(entry)


def _joined(earlier: list[Any], added: list[Any]) -> list[Any]:
    entries = {_entry_name(entry): entry for entry in earlier}
    for entry in added:
        name = _entry_name(entry)
        # A layer that gets a new file keeps its choice of columns, which may be there to leave out a label.
        if isinstance(entry, dict) and name in entries:
            entries[name] = entries[name] | {key: value for key, value in entry.items() if value is not None}
        else:
            entries[name] = entry
    return list(entries.values())


def merge_appended(earlier: Choices, choices: Choices) -> Choices:
    """Return `choices`, with each `Appended` list joined to the list that `earlier` has for the same setting."""
    return {
        name: _joined(earlier[name] or [], value) if isinstance(value, Appended) and name in earlier else value
        for name, value in choices.items()
    }


def log_list_changes(before: Choices, now: Choices) -> None:
    """Log the new value of each remembered list that changes, with a warning if it loses entries."""
    for name, earlier in before.items():
        entries = now.get(name) or []
        if not isinstance(earlier, list) or not earlier or entries == earlier:
            continue
        whole = ", ".join(map(_format_entry, entries)) or "empty"
        gone = [entry for entry in earlier if entry not in entries]
        if gone:
            log.warning(f"{name} no longer has {', '.join(map(_format_entry, gone))}. It is now: {whole}")
        else:
            log.info(f"{name} keeps what it had, and is now: {whole}. `--set {name}=` empties it first")
