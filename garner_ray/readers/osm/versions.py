"""Reduces an OSM file to the latest version of each object, for history files and for extracts that were merged."""

import tempfile
import warnings
from array import array
from itertools import compress
from pathlib import Path

import numpy as np
import osmium

from garner_ray.arrays import Array

# A smaller file is scanned in Python in less time than pyrosm takes to import.
_SMALL_FILE_BYTES = 1 << 20
# Any small box will do to keep a merged copy empty. This one is in the South Pacific.
_EMPTY_BOX = (-123.4, -48.9, -123.399, -48.899)


def _is_sorted(path: Path) -> bool:
    """Whether a PBF file is sorted by type and then by id, with no id repeated. False if pyrosm cannot tell."""
    from pyrosm import merge_pbf
    from pyrosm.exceptions import PBFException

    # Merging checks the order of every object in compiled code, also of those outside the box.
    with tempfile.TemporaryDirectory(prefix="garner-order-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No node of")
        try:
            merge_pbf([path], f"{folder}/empty.osm.pbf", bounding_box=_EMPTY_BOX, keep_relations=False, progress=False)
        except (ValueError, PBFException):
            return False
    return True


def _is_current(file: osmium.io.File) -> Array:
    """Return, for each object in the file's order, whether it is the latest version and is not deleted."""
    rows = array("q")
    for one in osmium.FileProcessor(file):
        assert not isinstance(one, osmium.osm.Changeset)
        rows.extend((ord(one.type_str()), one.id, one.version, one.deleted, len(one.tags)))
    types, ids, versions, deleted, tag_counts = np.frombuffer(rows, np.int64).reshape(-1, 5).T
    # Overpass's `out skel` repeats objects without their tags or versions, so the copy with most tags wins a tie.
    order = np.lexsort((-tag_counts, -deleted, -versions, ids, types))
    is_latest = np.ones(len(order), dtype=bool)
    is_latest[order[1:]] = (np.diff(types[order]) != 0) | (np.diff(ids[order]) != 0)
    return np.asarray(is_latest & (deleted == 0))


def latest_versions(path: Path, target: Path) -> Path:
    """Return a PBF file with each object of the PBF `path` once, and none that is deleted: `path`, or else `target`."""
    file = osmium.io.File(path, "pbf")
    with osmium.io.Reader(file, osmium.osm.NOTHING) as reader:
        header = reader.header()
    is_history = header.has_multiple_object_versions
    if not is_history:
        # A published extract names the moment that it shows. `osmium merge` drops that, but still says "sorted".
        is_snapshot = header.get("osmosis_replication_timestamp") and header.get("sorting")
        if is_snapshot or (path.stat().st_size > _SMALL_FILE_BYTES and _is_sorted(path)):
            return path
    is_current = _is_current(file)
    if is_current.all() and not is_history:
        return path
    with osmium.SimpleWriter(osmium.io.File(target, "pbf")) as writer:
        for one in compress(osmium.FileProcessor(file), is_current):
            writer.add(one)
    return target
