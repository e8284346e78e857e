"""Summarises how a map would be read, for `garner inspect`."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csgraph

from garner_ray.graphs.matrices import link_roads
from garner_ray.printing import Summary
from garner_ray.stages.roads import ROADS, RoadSettings
from garner_ray.stages.roads.area import city_area
from garner_ray.stages.roads.attributes import parse_attributes
from garner_ray.stages.roads.read import read_roads

_SHOWN_CLASSES = 6


def preview_map(store: str, settings: RoadSettings) -> Summary:
    """Read a map, and summarise its roads: their number, connectivity, classes and known attributes."""
    raw, counts, notes = read_roads(settings, city_area(store, settings))
    roads = parse_attributes(raw)
    links = link_roads(*(roads[end].to_numpy(zero_copy_only=False) for end in ("start", "end")))
    pieces = np.bincount(csgraph.connected_components(links, directed=False)[1])
    classes = Counter(name or "none" for name in roads["highway"].to_pylist()).most_common()
    having = {name: pc.sum(roads[name]).as_py() for name in ("oneway", "bridge", "tunnel")}
    having |= {name: pc.count(roads[name]).as_py() for name in ("name", "maxspeed_kph", "lanes")}
    having["junction ids"] = pc.count(roads["u"]).as_py()
    counts = counts | {name: pc.sum(roads[name]).as_py() for name in ("unreadable_lanes", "unreadable_maxspeed")}
    length_km = pc.sum(roads["length_m"]).as_py() / 1000
    lines = [
        f"{len(roads):,} directed roads, {length_km:,.1f} km, {links.nnz:,} links",
        f"Connected pieces: {len(pieces):,}, and the largest holds {pieces.max() / len(roads):.0%} of the roads",
        "Roads with " + ", ".join(f"{name}: {count:,}" for name, count in having.items()),
        "Classes: " + ", ".join(f"{name} {count:,}" for name, count in classes[:_SHOWN_CLASSES]),
        *(f"{counts[name]:,} {words}" for name, words in ROADS.remarks.items() if counts.get(name)),
        *notes,
    ]
    data = {"roads": len(roads), "links": links.nnz, "pieces": len(pieces), "length_km": round(length_km, 3)}
    data |= {"with": having, "classes": dict(classes), "counts": counts, "notes": notes}
    return Summary(data, "\n".join(lines))
