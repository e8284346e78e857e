"""Treats a source and the other files that GDAL reads for it as one dataset: lists, copies and fingerprints them."""

import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from garner_ray.store import files, sidecars
from garner_ray.store.manifest import fingerprint

# Overviews and a mosaic's tiles can be gigabytes. Beyond this, size and time stand for content, to keep `status` quick.
_MOST_HASHED_COMPANION_BYTES = 32 << 20


def _is_in_use(sidecar: str) -> bool:
    """Whether a sidecar exists, and is not the empty log that SQLite leaves while a database is merely being read."""
    found = files.info(sidecar)
    return found is not None and (found.size > 0 or not sidecar.lower().endswith("-wal"))


def _sidecars(uri: str, head: bytes) -> list[str]:
    order = {name: place for place, name in enumerate(sidecars.sidecar_names(Path(uri).name, head))}
    names = files.names_beside(uri) if order else []
    found = sorted((order[name.lower()], name) for name in names if name.lower() in order)
    beside = [f"{files.parent(uri).rstrip('/')}/{name}" for _, name in found]
    return list(filter(_is_in_use, beside))


def _members(uri: str) -> list[str]:
    """Return the datasets that a VRT or a MapInfo table names. Like GDAL, resolve a symbolic link to it first."""
    folder = files.parent(str(Path(uri).resolve()) if not files.is_s3(uri) and Path(uri).is_symlink() else uri)
    named = sidecars.members(files.read(uri).decode(errors="replace"))
    readable = [(path, is_relative) for path, is_relative in named if files.is_s3(path) or ":/" not in path]
    return [files.absolute(path, folder if is_relative else ".") for path, is_relative in readable]


def _is_in_geodatabase(uri: str) -> bool:
    return files.parent(uri).lower().endswith(".gdb") and uri.lower().endswith(("/gdb", ".gdbtable"))


def companions(uri: str) -> list[str]:
    """Return a source's path, followed by those of all other files that GDAL reads for it.

    Those are its sidecars, such as a Shapefile's `.dbf` or a raster's `.aux.xml`, whatever their case; the members of
    a VRT, with theirs; and all the files of a folder.
    """
    found = {uri: None}
    pending = [uri]
    seen = {uri}
    for dataset in pending:
        if files.info(dataset) is None or _is_in_geodatabase(dataset):
            folder = files.parent(dataset) if _is_in_geodatabase(dataset) else dataset
            if files.is_folder(folder):
                found |= dict.fromkeys(f"{folder}/{name}" for name in files.walk(folder))
            continue
        try:
            head = files.read(dataset, limit=sidecars.HEAD_BYTES)
        except OSError:  # Its reader says what is wrong.
            head = b""
        found |= dict.fromkeys([dataset, *_sidecars(dataset, head)])
        members = dict.fromkeys(_members(dataset) if sidecars.names_members(head) else ())
        pending += [member for member in members if member not in seen]
        seen.update(members)
    return list(found)


@contextmanager
def local_copy(uri: str) -> Iterator[Path]:
    """Yield a local path for a source, for libraries that read only local files. S3 files are downloaded."""
    # GDAL writes a `.gfs` beside a GML file that has no schema, which would then look like a change of the source.
    is_bare_gml = uri.lower().endswith(".gml") and not files.is_s3(uri) and companions(uri) == [uri]
    if not (files.is_s3(uri) or is_bare_gml):
        yield Path(uri)
        return
    with tempfile.TemporaryDirectory() as folder:
        if is_bare_gml:
            link = Path(folder, Path(uri).name)
            link.symlink_to(Path(uri).absolute())
            yield link
            return

        def copy_of(source: str) -> Path:
            """Return a file's local path. The bucket's layout is kept, since a VRT may name files in other folders."""
            return Path(folder + posixpath.normpath(f"/{source.removeprefix('s3://')}"))

        for source in companions(uri):
            if files.is_s3(source) and not (source == uri and files.is_folder(uri)):
                files.download(source, copy_of(source))
        yield copy_of(uri)


def source_id(uri: str) -> str | None:
    """Return an id that changes when a source or any of its `companions` does, or None if the source is absent."""
    if files.is_folder(uri):
        return fingerprint(files.walk(uri))
    ids: list[object] = []
    hashed_bytes = 0
    for part in companions(uri):
        is_core = part == uri or part.lower().endswith((*sidecars.SHAPEFILE_PARTS, "-wal"))
        found = None if is_core or files.is_s3(part) else files.info(part)
        hashed_bytes += found.size if found else 0
        ids.append(found if found and hashed_bytes > _MOST_HASHED_COMPANION_BYTES else files.content_id(part))
    return fingerprint(ids) if ids[0] else None
