"""Converts any OSM file to plain PBF, also those of editors and Overpass, which libosmium would misread or refuse."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import fsspec
import osmium
from osmium.osm import mutable

from garner_ray.errors import GarnerError
from garner_ray.readers.formats import refuse_huge_document
from garner_ray.readers.osm.objects import copy_objects
from garner_ray.readers.osm.versions import latest_versions

Element = dict[str, Any]
"""A node, way or relation, as in Overpass's JSON."""

_NEEDS_CONVERSION = re.compile(rb"""action=["']delete|visible=["']false|<remark|<action |<nd [^>]*lat=""")
_CHUNK_BYTES = 1 << 22


def _opened(path: Path, file_format: str) -> Any:
    compression = {"osm.gz": "gzip", "osm.bz2": "bz2"}.get(file_format)
    return fsspec.open(f"file://{path}", expand=False, compression=compression)


def _needs_conversion(path: Path, file_format: str) -> bool:
    with _opened(path, file_format) as file:
        tail = b""
        while chunk := file.read(_CHUNK_BYTES):
            if _NEEDS_CONVERSION.search(tail + chunk):
                return True
            tail = chunk[-100:]
    return False


def _refuse_remark(remark: str, label: str) -> None:
    raise GarnerError(
        f"{label} is incomplete. Overpass ended it with: {remark.strip()[:200]} "
        "Download it again, with a longer timeout or a smaller area."
    )


def _from_xml(path: Path, file_format: str, label: str) -> Iterator[Element]:
    with _opened(path, file_format) as file:
        for _, part in ElementTree.iterparse(file):
            if part.tag == "remark":
                _refuse_remark(part.text or "", label)
            if part.tag == "action":
                raise GarnerError(f"{label} is a diff from Overpass: it lists edits, not a map. Query without `diff`.")
            if part.tag not in ("node", "way", "relation"):
                continue
            yield part.attrib | {
                "type": part.tag,
                "visible": part.get("action") != "delete" and part.get("visible") != "false",
                "tags": {tag.attrib["k"]: tag.get("v", "") for tag in part.iterfind("tag")},
                "nodes": [node.get("ref") for node in part.iterfind("nd")],
                "geometry": [node.attrib if "lat" in node.attrib else None for node in part.iterfind("nd")],
                "members": [member.attrib for member in part.iterfind("member")],
            }
            part.clear()


def _from_json(path: Path, label: str) -> list[Element]:
    refuse_huge_document(path, label, "PBF")
    document = json.loads(path.read_bytes())
    if document.get("remark"):
        _refuse_remark(document["remark"], label)
    return list(document["elements"])


def _add_way(
    writer: osmium.SimpleWriter, way: Element, common: dict[str, Any], ids_by_place: dict[tuple[float, float], int]
) -> None:
    """Write a way, after any nodes whose positions it holds itself. `ids_by_place` collects made-up node ids."""
    points = way.get("geometry", ())
    node_ids = list(way.get("nodes") or [None] * len(points))
    for number, point in enumerate(points):
        if point:
            place = float(point["lon"]), float(point["lat"])
            # `out tags geom` leaves the nodes' ids out, so their positions must tell them apart.
            node_ids[number] = node_ids[number] or ids_by_place.setdefault(place, -1 - len(ids_by_place))
            writer.add_node(mutable.Node(id=int(node_ids[number] or 0), location=place))
    writer.add_way(mutable.Way(nodes=[int(node or 0) for node in node_ids], **common))


def _write(elements: Iterator[Element], target: Path) -> None:
    """Write the elements as a history PBF, which can mark an object as deleted."""
    ids_by_place: dict[tuple[float, float], int] = {}
    header = osmium.io.Header()
    header.has_multiple_object_versions = True
    with osmium.SimpleWriter(osmium.io.File(target, "osh.pbf"), header=header) as writer:
        for element in elements:
            common: dict[str, Any] = {
                "id": int(element["id"]),
                "version": int(element.get("version", 0)),
                "tags": {key: str(value) for key, value in element.get("tags", {}).items()},
                "visible": element.get("visible", True),
            }
            if element["type"] == "node" and not common["visible"]:
                writer.add_node(mutable.Node(**common))
            elif element["type"] == "node" and "lat" in element:
                writer.add_node(mutable.Node(location=(float(element["lon"]), float(element["lat"])), **common))
            elif element["type"] == "way":
                _add_way(writer, element, common, ids_by_place)
            elif element["type"] == "relation":
                members = [(one["type"][0], int(one["ref"]), one.get("role", "")) for one in element.get("members", ())]
                writer.add_relation(mutable.Relation(members=members, **common))


def _convert(path: Path, file_format: str, label: str, target: Path) -> Path:
    """Write an XML or JSON file's objects to the PBF file `target`."""
    if file_format != "osm.json" and not _needs_conversion(path, file_format):
        copy_objects(osmium.io.File(path, file_format), target)
        return target
    elements = iter(_from_json(path, label)) if file_format == "osm.json" else _from_xml(path, file_format, label)
    try:
        _write(elements, target)
    except (LookupError, TypeError, AttributeError, ElementTree.ParseError) as error:
        raise ValueError(repr(error)) from None
    return target


@contextmanager
def as_plain_osm(path: Path, file_format: str, label: str) -> Iterator[tuple[Path, str]]:
    """Yield the path and format of a PBF that has each object once, in its latest version, unless that is deleted.

    An ordinary PBF file is yielded as it is. Any other file gives a temporary copy.
    """
    with tempfile.TemporaryDirectory(prefix="garner-osm-") as folder:
        if file_format != "pbf":
            path = _convert(path, file_format, label, Path(folder, "converted.osm.pbf"))
        yield latest_versions(path, Path(folder, "latest.osm.pbf")), "pbf"
