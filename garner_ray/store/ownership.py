"""Tells the files that garner-ray wrote from a user's own, which may lie anywhere in a city's folder."""

import re
from contextlib import suppress
from pathlib import Path

from garner_ray.store import files

_HASH = "[0-9a-f]{32}"
_DATA = rf"[^/]+-{_HASH}\.(?:parquet|safetensors|pieces)"
_RECEIPT = rf"receipts/(?:[^/]+/)+(?:{_HASH}(?:-[0-9]+)?|[0-9]{{10}})\.json"
_LOSSES = rf"tensorboard/{_HASH}/events\.out\.tfevents\.[0-9]{{10}}"
_UNFINISHED_WRITE = rf"(?:[^/]+/)*\.partial-{_HASH}(?:\.\w+)?"
_WORKING_FOLDER = rf"(?:scratch/(?:{_HASH}/)?)*"
_LOOSE_FOLDER = rf"loose/encoded-{_HASH}/{_HASH}/"
_OWN = re.compile(rf"{_WORKING_FOLDER}(?:{_DATA}|{_RECEIPT}|{_LOSSES})|{_LOOSE_FOLDER}{_DATA}|{_UNFINISHED_WRITE}")
_RECORD_OR_SOURCE = re.compile(
    rf"(city|failure)\.json|[^/]+/manifest\.json|[^/]+/runs/[^/]+\.json|photos/.+\.jpg|given/[^/]+-{_HASH}\.\w+"
)


def is_own(path: str) -> bool:
    """Whether a path below a city, such as `roads/roads-<checksum>.parquet`, has the place and name of a stage's file.

    Every such name holds a hash, or lies among the receipts, so a user's file does not get one by chance.
    """
    return bool(_OWN.fullmatch(path.partition("/")[2]))


def is_record_or_source(path: str) -> bool:
    """Whether a path below a city is one of its JSON records, a downloaded photo, or data that was given in Python."""
    return bool(_RECORD_OR_SOURCE.fullmatch(path))


def remove_own_files(city_folder: str, below: str) -> None:
    """Empty a working folder of a city, such as `images/scratch`, except for any files of the user's."""
    folder = f"{city_folder}/{below}"
    files.in_threads(files.remove, [f"{folder}/{name}" for name in files.walk(folder) if is_own(f"{below}/{name}")])
    if not files.is_s3(folder):
        for inner in [*sorted(Path(folder).glob("**/"), reverse=True), Path(folder)]:
            with suppress(OSError):  # It is not empty.
                inner.rmdir()
