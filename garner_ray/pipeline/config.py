"""Resolves the settings from layers: defaults, then what the city remembers, then a TOML file, then options."""

import logging
import os
import tomllib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from garner_ray.errors import DamagedFileError, GarnerError, did_you_mean
from garner_ray.pipeline import STAGES
from garner_ray.pipeline.lists import merge_appended
from garner_ray.pipeline.moves import SourceLocator, paths_in, with_paths
from garner_ray.settings import RUNTIME, Choices, Option, Settings
from garner_ray.stages.declaration import Setup
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

_MAX_CONFIG_BYTES = 1 << 20


def options() -> dict[str, Option]:
    """Return every setting's `Option`, by dotted name."""
    return {owner.key(name): how for owner in (*STAGES, RUNTIME) for name, how in owner.settings.options().items()}


def option_of(name: str) -> Option:
    """Return a setting's `Option`. A setting of a user's recipe has the default one."""
    return options().get(name, Option())


def remembered_names() -> set[str]:
    """Return the names of the built-in settings that a city stores for later runs."""
    return {name for name, option in options().items() if option.is_remembered}


def starting_with(prefixes: str | tuple[str, ...], choices: Choices) -> Choices:
    """Return the choices whose names start with one of the `prefixes`, such as `train.` for a whole section."""
    return {name: value for name, value in choices.items() if name.startswith(prefixes)}


def display_name(name: str) -> str:
    """Return a setting's name as messages show it, with its flag if it has one: `--steps (train.steps)`."""
    flag = option_of(name).flag
    return f"{flag} ({name})" if flag else name


def _no_such_setting(name: str, names: list[str]) -> GarnerError:
    same_ending = [known for known in names if known.partition(".")[2] == name.rpartition(".")[2]]
    hint = f"Did you mean {same_ending[0]!r}?" if same_ending else did_you_mean(name, names)
    return GarnerError(f"There is no setting {name!r}. {hint}")


def _check_name(name: str) -> None:
    """Refuse an unknown name. One in `train` may be a user's recipe's, and so waits for `require_recipe_settings`."""
    section, _, field = name.partition(".")
    if name not in options() and not (section == TRAIN.name and field.isidentifier()):
        raise _no_such_setting(name, list(options()))


def require_recipe_settings(remembered: Choices, choices: Choices) -> None:
    """Raise an error for a choice that is neither a built-in setting nor one of the recipe in use."""
    names = list(options())
    further = [name for name, value in choices.items() if name not in names and value is not None]
    if not further:
        return
    recipe = resolve(remembered | choices).of(TRAIN).chosen
    if recipe.why_absent:
        if any(str(choices[name]) != str(remembered.get(name)) for name in further):
            raise GarnerError(recipe.why_absent)
        return
    names += map(TRAIN.key, recipe.settings.model_fields)
    for name in further:
        if name not in names:
            raise _no_such_setting(name, names)


def resolve(choices: Choices) -> Settings:
    """Return every stage's validated settings: the defaults, overridden by the choices that are not None."""
    nested: dict[str, dict[str, Any]] = {}
    for name, value in choices.items():
        _check_name(name)
        section, _, field = name.partition(".")
        if value is not None:
            nested.setdefault(section, {})[field] = value
    settings = Settings()
    for owner in (*STAGES, RUNTIME):
        try:
            settings[owner.name] = owner.settings.model_validate(owner.defaults(settings) | nested.get(owner.name, {}))
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".?")
            if not problem["loc"]:  # A user's recipe may check several settings together.
                raise GarnerError(f"The {owner.name} settings are not valid. {reason}.") from None
            name = owner.key(str(problem["loc"][0]))
            raise GarnerError(f"{name} is {choices.get(name)!r}. {reason}.") from None
    return settings


def _as_json_value(value: Any) -> Any:
    """Return a copy of the value with plain dicts and lists, and with a string in place of each `Path`."""
    if isinstance(value, Mapping):
        return {name: _as_json_value(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_value(one) for one in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def checked(choices: Choices, *, folder: str = ".") -> Choices:
    """Validate the choices, and return them with values of the settings' types and paths resolved from `folder`."""
    choices = {name: _as_json_value(value) for name, value in choices.items()}
    typed = {section: values.model_dump(mode="json") for section, values in resolve(choices).items()}
    for name, option in options().items():
        if choices.get(name) is not None:
            section, _, field = name.partition(".")
            value = typed[section][field]
            choices[name] = files.absolute(value, folder) if option.is_file else value
    for stage in STAGES:
        choices |= stage.normalise_choices(choices, folder)
        chosen = {name: group for group in stage.alternatives for name in group if choices.get(name) is not None}
        if len(set(chosen.values())) > 1:
            raise GarnerError(f"{' and '.join(chosen)} contradict each other. Give one of them.")
        if chosen:
            others = [name for group in stage.alternatives if group not in chosen.values() for name in group]
            choices = dict.fromkeys(others) | choices
    return choices


def with_implied(city: CityStore, remembered: Choices, choices: Choices) -> Choices:
    """Return `choices` with the settings that they imply, and with appended entries joined to the remembered lists."""
    choices = merge_appended(remembered, choices)
    for stage in STAGES:
        choices = stage.implied(city, remembered, choices) | choices
    require_recipe_settings(remembered, choices)
    return choices


def setup_of(city: CityStore, choices: Choices, base: Choices | None = None) -> Setup:
    """Return the city's setup: its remembered choices, overridden by `base`, and then by `choices`."""
    before = remembered(city) | (base or {})
    return Setup(city, resolve(before | with_implied(city, before, choices)))


def from_assignments(assignments: list[str]) -> Choices:
    """Parse `--set key=value` options. An empty value resets a setting, and several values for a list are joined."""
    defaults = resolve({})
    choices = Choices()
    for assignment in assignments:
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise GarnerError(f"--set {assignment!r} has no value. Write it as in --set graphs.radius_m=40.")
        _check_name(name)
        section, _, field = name.partition(".")
        is_list = getattr(defaults[section], field, None) == ()
        earlier = choices.get(name)
        if not is_list and name in choices and (earlier or "") != value:
            raise GarnerError(f"--set gives {name} two values, {earlier or ''!r} and {value!r}. Give one.")
        if not value:
            choices[name] = None
        elif is_list:
            choices[name] = [*(earlier or []), value]
        else:
            choices[name] = value
    return checked(choices)


def from_file(path: str) -> Choices:
    """Read choices from a TOML file. Relative paths in it start from the file's folder."""
    uri = files.absolute(path)
    try:
        text = files.read(uri, limit=_MAX_CONFIG_BYTES + 1)
        if len(text) > _MAX_CONFIG_BYTES:
            raise GarnerError(f"--config {path} is larger than 1 MiB, so it cannot be settings. Check the path.")
        document = tomllib.loads(text.decode("utf-8-sig"))
    except OSError as error:
        raise GarnerError(f"Cannot read --config {path}: {error.strerror or 'no such file'}.") from None
    except (ValueError, RecursionError) as error:
        raise GarnerError(f"--config {path} is not TOML in UTF-8: {error}. Correct it.") from None
    choices: Choices = {}
    for section, values in document.items():
        if isinstance(values, dict):
            choices |= {f"{section}.{name}": value for name, value in values.items()}
        else:
            choices[section] = values
    return checked(choices, folder=files.parent(uri))


def _read_record(city: CityStore) -> dict[str, Any]:
    record = city.read_json("city.json")
    if record is not None and not isinstance(record.get("settings"), dict):
        raise DamagedFileError(f"{city.uri('city.json')} holds no settings. Remove it and run the command again.")
    return record or {"settings": {}}


def remembered(city: CityStore) -> Choices:
    """Return the choices that the city has stored, with their paths updated if the project has moved."""
    record = _read_record(city)
    moved = SourceLocator(city, record).moved
    return dict(with_paths(record["settings"], lambda path: moved.get(path, path)))


def to_remember(choices: Choices) -> Choices:
    """Return the choices that a city stores for later runs: those that are set, and do not apply to one run only."""
    for_one_run = options().keys() - remembered_names()
    return {name: value for name, value in sorted(choices.items()) if value is not None and name not in for_one_run}


def remember(city: CityStore, choices: Choices) -> None:
    """Replace the city's stored choices in `city.json`, with an anchor for each path so that a move can be followed."""
    settings = to_remember(choices)
    anchors = SourceLocator(city, _read_record(city)).anchors(paths_in(settings))
    city.write_json("city.json", {"settings": settings, "anchors": anchors})


def has_unrecorded_move(city: CityStore) -> bool:
    """Whether `city.json` is behind on where the sources or the city are, or has no anchors yet."""
    record = _read_record(city)
    locator = SourceLocator(city, record)
    return bool(locator.moved or record.get("anchors", {}) != locator.anchors(paths_in(record["settings"])))


def _move_sources_of_manifests(city: CityStore, moved: dict[str, str]) -> None:
    for stage in STAGES:
        store = city.stage(stage.name)
        manifest = store.manifest()
        if manifest:
            sources = with_paths(manifest.sources, lambda path: moved.get(path, path))
            store.publish(manifest.model_copy(update={"sources": sources}))


def record_move(city: CityStore) -> None:
    """Write the sources' new paths into `city.json` and the manifests. The caller must hold the city's claim."""
    record = _read_record(city)
    locator = SourceLocator(city, record)
    moved = {old: locator.with_photos_found(new, locator.anchor(old)) for old, new in locator.moved.items()}
    for old, new in moved.items():
        log.info(f"{city.name} has moved, and now reads {new} in place of {old}")
    if moved:
        _move_sources_of_manifests(city, moved)
    remember(city, with_paths(record["settings"], lambda path: moved.get(path, path)))
