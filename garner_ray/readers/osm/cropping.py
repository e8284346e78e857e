"""Crops OpenStreetMap files, and looks up their nodes' positions."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path

import osmium
import shapely

from garner_ray.errors import GarnerError, first_line
from garner_ray.readers.formats import Bounds
from garner_ray.readers.osm.enclosing import enclosing_nodes

log = logging.getLogger(__name__)

# OSM stores positions in these steps.
_PRECISION_DEG = 1e-7


def _crop_pbf(source: Path, bounds: Bounds, target: Path, relations: bool) -> None:
    # pyrosm's `OSM.to_pbf` is this function behind a check of the file's ending, which downloads often lack.
    from pyrosm.pbf_export import crop_pbf

    options = {"keep_relations": relations, "complete_relations": relations, "progress": False}
    area: dict[str, object] = {"bounding_box": list(bounds)}
    if relations and len(far := enclosing_nodes(source, bounds)):
        # The crop keeps a way or relation whole if it keeps one of its nodes.
        specks = shapely.box(*(far - _PRECISION_DEG).T, *(far + _PRECISION_DEG).T)
        area = {"polygon": shapely.union_all([shapely.box(*bounds), *specks])}
    with warnings.catch_warnings():
        # The caller has a better message for an area that holds nothing.
        warnings.filterwarnings("ignore", "No node of")
        crop_pbf(str(source), str(target), **area, **options)


def crop_osm(path: Path, file_format: str, bounds: Bounds, folder: Path, *, relations: bool = False) -> Path:
    """Write a PBF in `folder` with every way that has a node within `bounds`, whole and in the source's order.

    With `relations`, it also has those ways' relations, and any park, lake or railway that encloses or crosses the box.
    """
    from pyrosm.exceptions import PBFException

    target = folder / "city.osm.pbf"
    plain = folder / "plain.osm.pbf"
    if file_format == "pbf":
        try:
            _crop_pbf(path, bounds, target, relations)
            return target
        except (ValueError, PBFException) as error:
            # libosmium reads more kinds of PBF, such as LZ4, and raises its own error for a broken one.
            log.warning(f"The map must be rewritten before it is cropped, which takes longer: {first_line(error)}")
    kinds = osmium.osm.NODE | osmium.osm.WAY | osmium.osm.RELATION
    output = osmium.io.File(plain, "pbf,add_metadata=false")
    with osmium.io.Reader(osmium.io.File(path, file_format), kinds) as reader, osmium.SimpleWriter(output) as writer:
        osmium.apply(reader, writer)
    _crop_pbf(plain, bounds, target, relations)
    return target


def node_locations(file: osmium.io.File) -> osmium.NodeLocationsForWays:
    """Return an osmium handler that adds node positions to the file's ways."""
    locations = osmium.NodeLocationsForWays(osmium.index.create_map("flex_mem"))
    locations.ignore_errors()
    # Nodes are read in a separate pass, since some tools write them after the ways that use them.
    with osmium.io.Reader(file, osmium.osm.NODE) as reader:
        osmium.apply(reader, locations)
    return locations


@contextmanager
def reading_osm(label: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, EOFError, BadGzipFile, osmium.InvalidLocationError) as error:
        raise GarnerError(
            f"{label} is not a whole OSM file ({first_line(error)}). If it is truncated, remove it and download it "
            "again."
        ) from None
