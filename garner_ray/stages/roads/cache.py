"""The versions of the OSM extracts in a store's cache, which all its cities share.

A stored extract never changes, since cities read their surroundings from it. A newer one is stored beside it, under
the next number: `finland.osm.pbf`, then `finland.2.osm.pbf`.
"""

import re
from collections.abc import Collection, Iterator

from garner_ray.store import files
from garner_ray.store.city import CityStore, list_cities

CACHE = ".cache"
"""The store's folder of downloaded outlines and extracts."""


def _stem(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:100]


def _path(name: str, number: int) -> str:
    suffix = "" if number == 1 else f".{number}"
    return f"{CACHE}/{_stem(name)}{suffix}.osm.pbf"


def _stored_numbers(store: str, name: str) -> list[int]:
    pattern = re.compile(rf"{_stem(name)}(?:\.([2-9]|[1-9][0-9]+))?\.osm\.pbf")
    matches = map(pattern.fullmatch, files.walk(f"{store}/{CACHE}"))
    return sorted(int(match[1] or 1) for match in matches if match)


def stored_versions(store: str, name: str) -> list[str]:
    """Return the paths below the store of an extract's cached versions, oldest first."""
    return [_path(name, number) for number in _stored_numbers(store, name)]


def next_version(store: str, name: str) -> str:
    """Return the path below the store at which to keep a new version of an extract."""
    return _path(name, max(_stored_numbers(store, name), default=0) + 1)


def _records(city: CityStore) -> Iterator[str]:
    """Yield the URIs of a city's settings, manifests and named runs."""
    yield city.uri("city.json")
    for folder in files.subfolders(city.uri()):
        names = ["manifest.json", *(f"runs/{name}" for name in files.walk(city.uri(f"{folder}/runs")))]
        uris = (city.uri(f"{folder}/{name}") for name in names)
        yield from filter(files.info, uris)


def remove_unless_used(store: str, paths: Collection[str]) -> None:
    """Remove those of some cached files that no record of any city in the store names."""
    if not paths:
        return
    unused = set(paths)
    for name in list_cities(store):
        for record in _records(CityStore(store, name)):
            try:
                text = files.read(record)
            except OSError:  # A record that cannot be read may name any of them.
                return
            unused = {path for path in unused if path.encode() not in text}
    for path in unused:
        files.remove(f"{store}/{path}")
