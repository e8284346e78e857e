"""Named runs: copies of a stage's manifest. A manifest's files never change, so the copy keeps a whole result."""

import re

from pydantic import ValidationError

from garner_ray.errors import DamagedFileError, GarnerError, did_you_mean
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Manifest
from garner_ray.store.migration import migrate

CURRENT, PREVIOUS = "current", "previous"
"""The names that the latest result, and the one that it replaced, always have."""
_NAME = re.compile(r"\w[\w.-]{0,63}")


def run_path(stage: StageStore, name: str) -> str:
    """Return the path of a run's record below its city."""
    if not _NAME.fullmatch(name):
        raise GarnerError(f"{name!r} cannot name a run. Use up to 64 letters, digits, '_', '-' and '.', as in 2027-01.")
    return f"{stage.name}/runs/{name}.json"


def run_names(stage: StageStore) -> list[str]:
    records = (name for name in files.walk(stage.city.uri(f"{stage.name}/runs")) if name.endswith(".json"))
    return sorted(filter(_NAME.fullmatch, (name.removesuffix(".json") for name in records)))


def read_run(stage: StageStore, name: str) -> Manifest:
    if name == CURRENT and (manifest := stage.manifest()):
        return manifest
    if (record := stage.city.read_json(path := run_path(stage, name))) is None:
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
    run_path(stage, name)
    if name.casefold() in (CURRENT, PREVIOUS):
        raise GarnerError(f"Every city has the runs {CURRENT} and {PREVIOUS} already. Give --run another name.")


def _is_same(one: Manifest, other: Manifest) -> bool:
    return (one.tables, one.earlier_tables) == (other.tables, other.earlier_tables)


def keep_run(stage: StageStore, name: str, manifest: Manifest) -> None:
    """Keep a result under a name, unless another result has that name."""
    if files.info(stage.city.uri(path := run_path(stage, name))) and not _is_same(read_run(stage, name), manifest):
        options = stage.city.options()
        raise GarnerError(
            f"The run has finished, but an earlier one is named {name!r}, and is kept. Name the new one with "
            f"`garner train {options} --run OTHER`, or first free the name: garner runs {options} --remove {name}"
        )
    stage.city.write_json(path, manifest.model_dump(by_alias=True))


def keep_previous(stage: StageStore, replacement: Manifest) -> None:
    """Keep the stage's result as `PREVIOUS`, if the result that is about to replace it differs."""
    if (manifest := stage.manifest()) and not _is_same(manifest, replacement):
        stage.city.write_json(run_path(stage, PREVIOUS), manifest.model_dump(by_alias=True))


def remove_run(stage: StageStore, name: str) -> None:
    """Forget a run's name. `clean` then removes the files that nothing else needs."""
    if name == CURRENT:
        raise GarnerError(f"The run {CURRENT} is the city's result, and cannot be removed. Name another.")
    read_run(stage, name)
    files.remove(stage.city.uri(run_path(stage, name)))
