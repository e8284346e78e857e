"""Checks a file that a user asks to write: its ending, and that it is no source, store's file or read-only file."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from garner_ray.errors import GarnerError
from garner_ray.pipeline import STAGES, config
from garner_ray.pipeline.moves import paths_in, whereabouts
from garner_ray.stages.declaration import Setup
from garner_ray.stages.images import IMAGES, PHOTO_ENDINGS, is_tar
from garner_ray.stages.train import TRAIN, Trained
from garner_ray.store import datasets, files, runs
from garner_ray.store.city import CityStore, list_cities
from garner_ray.store.ownership import is_own, is_record_or_source

_ANY_WRITE_BIT = 0o222
# A folder of photos may hold anything else too. Every file of any other source's folder is a part of it.
_PHOTO_FOLDERS = ("--images", "--queries", "--photo")


def resolved(uri: str) -> str:
    """Return the path with every symbolic link followed. An S3 URI is returned as it is."""
    return uri if files.is_s3(uri) else os.path.realpath(uri)


def _sources_of_runs(city: CityStore) -> Iterator[tuple[str, str]]:
    """Yield a description and a path for each source that one of the city's runs was made from."""
    for run, manifest in runs.all_runs(city.stage(TRAIN.name)).items():
        for made in (manifest, *manifest.made_from.values()):
            for path in paths_in(made.sources):
                is_photos = made.stage == IMAGES.name and path == made.sources["source"]
                what = f"{city.name}'s run {run}, which reads it as {'--images' if is_photos else 'a source'}"
                yield from ((what, place) for place in whereabouts(path, manifest.city_folder, city))


def sources_of_store(store: str) -> Iterator[tuple[str, str]]:
    """Yield a description and a path for each source of each city: those now chosen, last read or of a run."""
    for name in list_cities(store):
        with suppress(GarnerError):  # A damaged city must not stop the work on another.
            city = CityStore(store, name)
            setup = Setup(city, config.resolve(config.remembered(city)))
            for stage in STAGES:
                chosen = setup.settings.of(stage)
                manifest = city.stage(stage.name).manifest()
                if manifest:
                    setup.results[stage.name] = stage.result.of(manifest)
                found = [*chosen.files().items(), *(manifest.sources.items() if manifest else ())]
                if all(map(setup.has, stage.needs(setup))):
                    found += stage.sources(setup).items()
                for setting, uri in found:
                    if uri and uri.startswith(("/", "s3://")):
                        option = chosen.options().get(setting)
                        yield f"{name}'s {option.flag if option and option.flag else setting}", uri
            yield from _sources_of_runs(city)


def is_part_of(uri: str, what: str, source: str) -> bool:
    """Whether the file `uri` is the source, one of its companions, or one of the files of its folder."""
    if files.is_s3(uri) != files.is_s3(source):
        return False
    if not files.is_folder(source):
        return any(files.is_same(uri, part) for part in datasets.companions(source))
    if what.endswith(_PHOTO_FOLDERS) and not (uri.lower().endswith(PHOTO_ENDINGS) or is_tar(uri)):
        return False
    return resolved(uri).startswith(f"{resolved(source)}/") or uri.startswith(f"{source}/")


def _listed_photos(city: CityStore) -> Iterator[tuple[str, str]]:
    """Yield a description and a path for each photo file that the city or one of its runs has encoded."""
    results = [IMAGES.finished(city)]
    results += [Trained.of(run).earlier(IMAGES) for run in runs.all_runs(city.stage(TRAIN.name)).values()]
    watched = dict.fromkeys(file for images in results if images for file in images.watched or [])
    for shard in city.each_table(list(watched)):
        yield from ((f"a photo of {city.name}", path) for path in shard["path"].to_pylist())


def refuse_to_overwrite(option: str, out: str, store: str, read_now: Iterable[tuple[str, str]] = ()) -> None:
    """Raise an error if `out` is a source, a store's file or read-only. `read_now` adds (option, path) sources."""
    if not files.info(out):
        return
    advice = f"Give {option} another file."
    sources = [*read_now, *sources_of_store(store)]
    if out.lower().endswith(PHOTO_ENDINGS):
        sources += [photo for name in list_cities(store) for photo in _listed_photos(CityStore(store, name))]
    for what, source in dict.fromkeys(sources):
        if is_part_of(out, what, source):
            raise GarnerError(f"{option} {out} would overwrite {what}, {source}. {advice}")
    below_city = resolved(out).removeprefix(f"{resolved(store)}/").partition("/")[2]
    if resolved(out).startswith(f"{resolved(store)}/") and (is_own(below_city) or is_record_or_source(below_city)):
        raise GarnerError(f"{option} {out} would overwrite one of the store's own files. {advice}")
    if not files.is_s3(out) and not (Path(out).stat().st_mode & _ANY_WRITE_BIT and os.access(out, os.W_OK)):
        raise GarnerError(f"{option} {out} is read-only. Make it writable, or give {option} another file.")


def ending_of(out: str, allowed: Collection[str], option: str = "--out") -> str:
    """Return the file's ending in lower case. Raise an error, which names the `option`, if it is not `allowed`."""
    ending = PurePosixPath(out).suffix.lower()
    if ending not in allowed:
        raise GarnerError(f"{option} {out} must end in one of {', '.join(allowed)}: the ending chooses the format.")
    return ending


def written_through(out: str) -> str:
    """Return the file that `out` links to, if it is a link, so that writing replaces that file and keeps the link."""
    return resolved(out) if not files.is_s3(out) and Path(out).is_symlink() else out
