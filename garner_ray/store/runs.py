"""Named runs: copies of a stage's manifest. A manifest's files never change, so the copy keeps a whole result."""

import re
from dataclasses import dataclass
from typing import TypeGuard

from pydantic import ValidationError

from garner_ray.errors import DamagedFileError, GarnerError, did_you_mean
from garner_ray.store import files
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Manifest, StoredFile, fingerprint
from garner_ray.store.migration import migrate

CURRENT = "current"
PREVIOUS = "previous"
"""The names that the latest result, and the one that it replaced, always have."""
_NAME = re.compile(r"\w[\w.-]{0,63}")


@dataclass(frozen=True)
class RunStore(CityStore):
    """A city, as it is read for a named run. Running the city again does not restore such a run's own files."""

    run: str
    own_paths: frozenset[str]
    """The run's files that the city's current result does not share."""

    def damage(self, file: StoredFile, problem: str) -> DamagedFileError:
        """Return the error to raise for a missing or damaged file, which differs if only this run has that file."""
        if file.path not in self.own_paths:
            return super().damage(file, problem)
        return DamagedFileError(
            f"{self.uri(file.path)} is {problem}. It belongs to the run {self.run}, which no command makes again. "
            f"Restore it from a copy of the store, or give it up: garner runs {self.options()} --remove {self.run}"
        )


def is_named(run: str | None) -> TypeGuard[str]:
    """Whether `run` names a kept result, and not the city's current one."""
    return run not in (None, CURRENT)


def store_of_run(stage: StageStore, name: str | None) -> CityStore:
    """Return the store to read one of the stage's runs through. None is the current run."""
    city = CityStore(stage.city.store, stage.city.name)
    if not is_named(name):
        return city
    current = stage.manifest()
    own = set(read_run(stage, name).needed_files()) - set(current.needed_files() if current else [])
    return RunStore(city.store, city.name, name, frozenset(file.path for file in own))


def run_path(stage: StageStore, name: str) -> str:
    """Return the path of a run's record below its city."""
    if not _NAME.fullmatch(name):
        raise GarnerError(f"{name!r} cannot name a run. Use up to 64 letters, digits, '_', '-' and '.', as in 2027-01.")
    return f"{stage.name}/runs/{name}.json"


def run_names(stage: StageStore) -> list[str]:
    """Return the sorted names of a stage's kept runs, which include `PREVIOUS` if there is one, and not `CURRENT`."""
    records = (name for name in files.walk(stage.city.uri(f"{stage.name}/runs")) if name.endswith(".json"))
    return sorted(filter(_NAME.fullmatch, (name.removesuffix(".json") for name in records)))


def read_run(stage: StageStore, name: str) -> Manifest:
    """Return the manifest of a run, or raise an error that suggests another name if there is no such run."""
    current = stage.manifest() if name == CURRENT else None
    if current:
        return current
    path = run_path(stage, name)
    record = stage.city.read_json(path)
    if record is None:
        if name == PREVIOUS:
            raise GarnerError(
                f"{stage.city.name} has no previous run: it was built once, or `clean` has removed that. "
                "Name another run, or run the city on a newer map first."
            )
        hint = did_you_mean(name, [CURRENT, *run_names(stage)])
        raise GarnerError(f"{stage.city.name} has no run {name!r}. {hint} `garner run --run NAME` names one.")
    try:
        return Manifest.model_validate(migrate(record))
    except (ValidationError, KeyError):
        raise DamagedFileError(f"{stage.city.uri(path)} is no record of a run. Move it away.") from None


def check_new_name(stage: StageStore, name: str) -> None:
    """Raise an error if `name` is reserved, or has characters that a run's name cannot have."""
    run_path(stage, name)
    if name.casefold() in (CURRENT, PREVIOUS):
        raise GarnerError(f"Every city has the runs {CURRENT} and {PREVIOUS} already. Give --run another name.")


def _content(manifest: Manifest) -> str:
    """Return an id of a result's model, vectors and roads. A sweep's run lacks other tables that `train`'s has."""
    tables = manifest.earlier_tables | manifest.tables
    return fingerprint([tables.get(name) for name in ("model", "embeddings", "roads")])


def _is_same(one: Manifest, other: Manifest) -> bool:
    return (one.tables, one.earlier_tables) == (other.tables, other.earlier_tables)


def is_taken(stage: StageStore, name: str) -> bool:
    """Whether the stage already keeps a run of this name."""
    return files.info(stage.city.uri(run_path(stage, name))) is not None


def refuse_if_taken(stage: StageStore, name: str, result: Manifest | None) -> None:
    """Raise an error if the name belongs to another result. `result` is None if it is yet to be made."""
    if is_taken(stage, name) and not (result and _is_same(read_run(stage, name), result)):
        raise GarnerError(
            f"An earlier run is named {name!r}, and is kept, so nothing was trained. Give --run another name, or "
            f"first free this one: garner runs {stage.city.options()} --remove {name}"
        )


def write_run(stage: StageStore, name: str, manifest: Manifest) -> None:
    """Record a result under a name, in place of any other."""
    if name == CURRENT:
        stage.publish(manifest)
    else:
        stage.city.write_json(run_path(stage, name), manifest.model_dump(by_alias=True))


def all_runs(stage: StageStore) -> dict[str, Manifest]:
    """Return the named results, the previous one and the current one, by name."""
    current = [CURRENT] if stage.manifest() else []
    return {name: read_run(stage, name) for name in (*run_names(stage), *current)}


def distinct_runs(stage: StageStore) -> dict[tuple[str, ...], Manifest]:
    """Return each result once, under all its names. Those that a user gave come first, and `PREVIOUS` last."""
    found = all_runs(stage)
    names_by_content: dict[str, list[str]] = {}
    for name in sorted(found, key=lambda name: (name == PREVIOUS, name == CURRENT)):
        names_by_content.setdefault(_content(found[name]), []).append(name)
    return {tuple(names): found[names[0]] for names in names_by_content.values()}


def keep_previous(stage: StageStore, replacement: Manifest) -> None:
    """Keep the stage's result as `PREVIOUS`, if the result that is about to replace it differs."""
    manifest = stage.manifest()
    if manifest and not _is_same(manifest, replacement):
        write_run(stage, PREVIOUS, manifest)


def remove_run(stage: StageStore, name: str) -> None:
    """Forget a run's name. `clean` then removes the files that nothing else needs."""
    if name == CURRENT:
        raise GarnerError(f"The run {CURRENT} is the city's result, and cannot be removed. Name another.")
    read_run(stage, name)
    files.remove(stage.city.uri(run_path(stage, name)))
