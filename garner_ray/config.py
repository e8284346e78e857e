"""All settings, and how they are layered: defaults, then what the city remembers, a TOML file, and options."""

import tomllib
from typing import Any

from pydantic import ValidationError

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.evaluation.settings import EvaluateSettings
from garner_ray.fetching.settings import FetchSettings
from garner_ray.graphs.settings import GraphSettings
from garner_ray.imagery.settings import ImageSettings
from garner_ray.roads.settings import RoadSettings
from garner_ray.runtime.settings import RuntimeSettings
from garner_ray.section import Section
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.training.settings import TrainSettings, is_model_file

Choices = dict[str, Any]
"""The settings that a user has set, by their dotted names. None takes a choice back."""

FOR_ONE_RUN = ("evaluate.studies", "evaluate.seeds")
_PATHS = (
    "roads.source", "roads.boundary", "images.source", "graphs.road_vectors",
    "evaluate.function", "evaluate.speeds", "evaluate.queries",
)  # fmt: skip
_AREAS = ("roads.place", "roads.bbox", "roads.boundary")
# Within a row, choosing from one group takes back what the city remembers of the others.
_ALTERNATIVES = (
    tuple((name,) for name in _AREAS),
    (("images.source",), ("fetch.source",)),
    (("train.model",), ("train.with_cities", "train.recipe", "train.steps", "train.seed")),
)
_MAX_CONFIG_BYTES = 1 << 20


class Settings(Section):
    roads: RoadSettings = RoadSettings()
    fetch: FetchSettings = FetchSettings()
    images: ImageSettings = ImageSettings()
    graphs: GraphSettings = GraphSettings()
    train: TrainSettings = TrainSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    runtime: RuntimeSettings = RuntimeSettings()


def setting_names() -> list[str]:
    return [f"{section}.{name}" for section, values in Settings().model_dump().items() for name in values]


def _check_name(name: str) -> None:
    names = setting_names()
    if name not in names:
        same_ending = [known for known in names if known.partition(".")[2] == name.rpartition(".")[2]]
        hint = f"Did you mean {same_ending[0]!r}?" if same_ending else did_you_mean(name, names)
        raise GarnerError(f"There is no setting {name!r}. {hint}")


def resolve(choices: Choices) -> Settings:
    nested: dict[str, dict[str, Any]] = {}
    for name, value in choices.items():
        _check_name(name)
        section, _, field = name.partition(".")
        if value is not None:
            nested.setdefault(section, {})[field] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"][:2]))
        raise GarnerError(f"{name} is {choices.get(name)!r}. {problem['msg'].removeprefix('Value error, ')}.") from None


def checked(choices: Choices, *, folder: str = ".") -> Choices:
    """With each value in its own type, and paths made absolute from `folder`."""
    typed = resolve(choices).model_dump(mode="json")
    choices = {
        name: None if value is None else typed[name.partition(".")[0]][name.partition(".")[2]]
        for name, value in choices.items()
    }
    for name in _PATHS:
        if choices.get(name) is not None:
            choices[name] = files.absolute(choices[name], folder)
    encoder = (choices.get("images.encoder") or "").removeprefix("local-dir:")
    if encoder and not files.is_s3(encoder) and files.is_folder(local := files.absolute(encoder, folder)):
        choices["images.encoder"] = local
    if is_model_file(choices.get("train.model") or ""):
        choices["train.model"] = files.absolute(choices["train.model"], folder)
    if choices.get("images.source") or choices.get("fetch.source"):
        choices.setdefault("images.enabled", True)
    return _without_alternatives(choices)


def layered(*layers: Choices) -> Choices:
    """One command's choices. Later layers win, and a new map file is taken whole unless an area comes with it."""
    choices = {name: value for layer in layers for name, value in layer.items()}
    return dict.fromkeys(_AREAS if choices.get("roads.source") else ()) | choices


def _without_alternatives(choices: Choices) -> Choices:
    for groups in _ALTERNATIVES:
        chosen = {name: group for group in groups for name in group if choices.get(name) is not None}
        if len(set(chosen.values())) > 1:
            raise GarnerError(f"{' and '.join(chosen)} contradict each other. Give one of them.")
        if chosen:
            choices = {name: None for group in groups if group not in chosen.values() for name in group} | choices
    return choices


def from_assignments(assignments: list[str]) -> Choices:
    """From `--set key=value`. An empty value goes back to the default."""
    choices: Choices = {}
    for assignment in assignments:
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise GarnerError(f"--set {assignment!r} has no value. Write it as in --set graphs.radius_m=40.")
        _check_name(name)
        choices[name] = value or None
    return checked(choices)


def from_file(path: str) -> Choices:
    """Relative paths in the file start from its folder."""
    uri = files.absolute(path)
    try:
        if len(text := files.read(uri, limit=_MAX_CONFIG_BYTES + 1)) > _MAX_CONFIG_BYTES:
            raise GarnerError(f"--config {path} is larger than 1 MiB, so it cannot be settings. Check the path.")
        document = tomllib.loads(text.decode("utf-8-sig"))
    except OSError as error:
        raise GarnerError(f"Cannot read --config {path}: {error.strerror or 'no such file'}.") from None
    except (ValueError, RecursionError) as error:
        raise GarnerError(f"--config {path} is not TOML in UTF-8: {error}. Correct it.") from None
    choices: Choices = {}
    for section, values in document.items():
        is_table = isinstance(values, dict)
        choices |= {f"{section}.{name}": value for name, value in values.items()} if is_table else {section: values}
    return checked(choices, folder=files.parent(uri))


def remembered(city: CityStore) -> Choices:
    record = city.read_json("city.json")
    return dict(record["settings"]) if record else {}


def lasting(choices: Choices) -> Choices:
    """What a city remembers. How to use the machines, and which study to make, belong to one run."""
    made = {name: value for name, value in sorted(choices.items()) if value is not None}
    return {name: value for name, value in made.items() if not name.startswith(("runtime.", *FOR_ONE_RUN))}


def remember(city: CityStore, choices: Choices) -> None:
    city.write_json("city.json", {"settings": lasting(choices)})
