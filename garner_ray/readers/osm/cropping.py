"""Crops OpenStreetMap files to a box."""

import logging
import tempfile
import warnings
from pathlib import Path

import osmium
import shapely

from garner_ray.errors import first_line
from garner_ray.readers.formats import Bounds
from garner_ray.readers.osm.enclosing import enclosing_nodes
from garner_ray.readers.osm.objects import copy_objects

log = logging.getLogger(__name__)

# OSM stores positions in these steps.
_PRECISION_DEG = 1e-7


def _area_to_keep(source: Path, bounds: Bounds) -> Bounds | shapely.Geometry:
    """Return the box, with a speck around one node of each far feature that may enclose or cross it."""
    far = enclosing_nodes(source, bounds)
    if not len(far):
        return bounds
    # The crop keeps a way or relation whole if it keeps one of its nodes.
    specks = shapely.box(*(far - _PRECISION_DEG).T, *(far + _PRECISION_DEG).T)
    return shapely.union_all([shapely.box(*bounds), *specks])


def _crop_pbf(source: Path, bounds: Bounds, target: Path, *, relations: bool) -> None:
    from pyrosm import OSM

    area = _area_to_keep(source, bounds) if relations else bounds
    with tempfile.TemporaryDirectory(prefix="garner-link-") as folder, warnings.catch_warnings():
        # The caller has a better message for an area that holds nothing.
        warnings.filterwarnings("ignore", "No node of")
        link = Path(folder, "map.osm.pbf")  # pyrosm requires this ending, which downloads often lack.
        link.symlink_to(source.absolute())
        extract = OSM(link, bounding_box=area, complete_relations=relations, progress=False)
        extract.to_pbf(str(target), keep_relations=relations)


def crop_osm(path: Path, file_format: str, bounds: Bounds, folder: Path, *, relations: bool = False) -> Path:
    """Write a PBF in `folder` with every way that has a node within `bounds`, whole and in the source's order.

    With `relations`, it also has those ways' relations, and any park, lake or railway that encloses or crosses the box.
    """
    from pyrosm.exceptions import PBFException

    target = folder / "city.osm.pbf"
    plain = folder / "plain.osm.pbf"
    if file_format == "pbf":
        try:
            _crop_pbf(path, bounds, target, relations=relations)
            return target
        except (ValueError, PBFException) as error:
            # libosmium reads more kinds of PBF, such as LZ4, and raises its own error for a broken one.
            log.warning(f"The map must be rewritten before it is cropped, which takes longer: {first_line(error)}")
    copy_objects(osmium.io.File(path, file_format), osmium.io.File(plain, "pbf,add_metadata=false"))
    _crop_pbf(plain, bounds, target, relations=relations)
    return target
