"""Reduces an OSM file to the latest version of each object, for history files and for extracts that were merged."""

from array import array
from itertools import compress
from pathlib import Path

import numpy as np
import osmium

from garner_ray.arrays import Array

# A smaller file is scanned in Python in less time than pyrosm takes to import.
_SMALL_FILE_BYTES = 1 << 20


def _has_ascending_ids(path: Path) -> bool:
    """Whether the ids of each type of object only rise, so that none is repeated. False if pyrosm cannot tell."""
    from pyrosm.exceptions import PBFException
    from pyrosm.pbfreader import iter_decoded_blocks

    last_ids = [np.empty(0, np.int64)] * 3
    try:
        for _, _, *types in iter_decoded_blocks(str(path)):
            for number, objects in enumerate(types):
                if objects is not None:
                    ids = np.concatenate([last_ids[number], objects["id"]])
                    if (np.diff(ids) <= 0).any():
                        return False
                    last_ids[number] = ids[-1:]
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
        if is_snapshot or (path.stat().st_size > _SMALL_FILE_BYTES and _has_ascending_ids(path)):
            return path
    is_current = _is_current(file)
    if is_current.all() and not is_history:
        return path
    with osmium.SimpleWriter(osmium.io.File(target, "pbf")) as writer:
        for one in compress(osmium.FileProcessor(file), is_current):
            writer.add(one)
    return target
