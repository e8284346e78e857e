"""Defines the commands and options, and turns arguments into cities and settings. A dotted `dest` is a setting."""

import argparse
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, get_args

from garner_ray.errors import GarnerError
from garner_ray.pipeline import GOAL, STAGES, config
from garner_ray.pipeline.lists import Appended, merge_appended
from garner_ray.pipeline.unused import unused_settings
from garner_ray.recipes.pretrained import PRETRAINING_STEPS
from garner_ray.results import exported_tables
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.store.city import CityStore, default_store, existing_city, list_cities
from garner_ray.version import __version__

_STORE_HELP = "where results are kept: a folder or an s3:// URI (default: $GARNER_STORE, or ./garner-store)"
_COLUMN_HELP = "the column that holds the labels, if the file has several"
_KIND_HELP = "the labels' type; with counts, each row is an event such as a crash"
_DOCTOR_HELP = {
    IMAGES.key("encoder"): "the encoder to check and time",
    IMAGES.key("enabled"): "skip the check of the encoder",
    TRAIN.key("workers"): "wait for this many workers (default: those that are running, or else one node)",
}
_PRETRAIN_HELP = {
    TRAIN.key("steps"): f"the number of training steps (default: {PRETRAINING_STEPS})",
    **{TRAIN.key(name): "as for train" for name in ("workers", "seed")},
}
_INSPECT_HELP = {ROADS.key(name): "as for prepare-roads" for name in ("bbox", "boundary", "network", "fields", "codes")}


def _literals(annotation: Any) -> list[str]:
    """Return the values of any `Literal` within a type."""
    return [word for part in get_args(annotation) for word in ([part] if isinstance(part, str) else _literals(part))]


def _add_settings(command: argparse.ArgumentParser, stage: AnyStage, only: dict[str, str] | None = None) -> None:
    """Add a stage's options to a command. If given, `only` maps the settings to add to their help texts."""
    for name, option in stage.settings.options().items():
        if not option.flag or (only is not None and stage.key(name) not in only):
            continue
        field, choices = stage.settings.model_fields[name], option.choices()
        how: dict[str, Any] = {"metavar": option.metavar, "action": "append" if field.default == () else "store"}
        text = " ".join((field.description or "").split())
        if choices := choices or _literals(field.annotation):
            text += f" One of: {', '.join(choices)}."
        if field.default == () and option.is_remembered:
            text += f" Appends to the city's remembered list; --set {stage.key(name)}= empties that first."
        if field.default is True:
            how = {"action": "store_false"}
        elif field.default not in (None, ()):
            text += f" Default: {field.default}."
        text = only[stage.key(name)] if only else text.replace("%", "%%")
        command.add_argument(option.flag, dest=stage.key(name), default=argparse.SUPPRESS, help=text, **how)


def _add_result_commands(add: Callable[[str, str], argparse.ArgumentParser]) -> None:
    export = add("export", "write a table, the graph or the model as one file")
    export.add_argument("--table", default="embeddings", choices=list(exported_tables()), help="what to write")
    export.add_argument("--resolution", type=int, metavar="N", help="H3 resolution for --table cells (default: 8)")
    formats = ".parquet, .gpkg, .csv, .npy or .npz; .npz or .dgl for the graph; .safetensors for the model"
    export.add_argument("--out", metavar="FILE", required=True, help=f"the file to write: {formats}")

    search = add("search", "find the roads most like a road, a photo or a text")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--road", metavar="ID", action="append", help="a road_id to match; repeat to join roads")
    query.add_argument("--route", metavar="FILE", help="a route to match: a file of lines, or a table of road_ids")
    query.add_argument("--queries", metavar="DIR|TABLE", help="many queries at once: a folder of photos, or a table")
    query.add_argument("--photo", metavar="FILE", help="a photo, to find the roads where it may have been taken")
    query.add_argument("--text", help="a description to match, if the city's encoder is a CLIP model")
    search.add_argument("--top", type=int, default=10, metavar="N", help="how many roads to list (default: 10)")
    search.add_argument("--min-distance-m", type=float, default=0, metavar="M", help="least distance from --road")
    search.add_argument("--no-distinct", dest="distinct", action="store_false", help="allow several hits per place")
    search.add_argument("--out", metavar="FILE", help="also write the results to a .parquet, .gpkg or .csv file")

    predict = add("predict", "predict a class, a number or a count for every road, from labels on a few")
    predict.add_argument("--labels", metavar="FILE", help="known labels: a table, polygons, lines or events")
    predict.add_argument("--out", metavar="FILE", required=True, help="the file to write: .parquet, .gpkg or .csv")
    predict.add_argument("--column", metavar="NAME", help=f"{_COLUMN_HELP}; without --labels, a column of the roads")
    predict.add_argument("--encoding", metavar="NAME", help="text encoding of the labels' file, such as cp1250")
    predict.add_argument("--kind", default="auto", choices=["auto", "classes", "numbers", "counts"], help=_KIND_HELP)
    predict.add_argument("--per-km", action="store_true", help="give counts of events as rates for each kilometre")
    predict.add_argument("--unknown", metavar="CODE", action="append", default=[], help="a label that means no value")
    predict.add_argument("--coverage", type=float, default=0.9, metavar="P", help="interval coverage (default: 0.9)")
    predict.add_argument("--without", metavar="NAME", action="append", default=[], help="an input to leave out")
    predict.add_argument("--for-city", metavar="NAME", help="predict for another city that has the same model")
    predict.add_argument("--for-city-labels", metavar="FILE", help="labels on some roads of the --for-city city")

    report = add("report", "write a map of the embeddings, as one HTML file that works offline")
    report.add_argument("--out", metavar="FILE", required=True, help="the .html file to write")
    report.add_argument("--credit", metavar="TEXT", action="append", default=[], help="attribution for your data")


def build_parser() -> argparse.ArgumentParser:
    description = "Road embeddings from road networks and street-level photos."
    parser = argparse.ArgumentParser(prog="garner", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"garner-ray {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--city", metavar="NAME", help="the city's name in the store")
        command.add_argument("--store", metavar="URI", help=_STORE_HELP)
        command.add_argument("--config", metavar="FILE", help="read settings from this TOML file")
        command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="set any setting by name")
        command.add_argument("--json", action="store_true", help="print one JSON summary on stdout")
        return command

    runs = [(stage.command, stage.summary, stage) for stage in STAGES]
    for name, summary, last in [*runs, ("run", "run every stage up to the embeddings", GOAL)]:
        command = add(name, summary)
        command.set_defaults(last=last)
        # A command also takes the options of the earlier stages, since it may run them first.
        for stage in STAGES[: STAGES.index(last) + 1]:
            _add_settings(command, stage)
    evaluate = commands.choices[EVALUATE.command]
    evaluate.add_argument("--plot", metavar="FILE", help="plot the parameter sweeps to a .png, .svg or .pdf file")
    tables = add("paper-tables", "import the authors' data release, and score every method of the paper on it")
    tables.add_argument("--release", metavar="DIR", required=True, help="the folder that holds singapore/ and nyc/")
    pretrain = add("pretrain", "train a network on many cities, for other cities to start from")
    pretrain.add_argument("maps", nargs="+", metavar="MAP", help="an OSM extract, or the name of a city in the store")
    pretrain.add_argument("--out", metavar="FILE", required=True, help="the .safetensors file to write")
    _add_settings(pretrain, TRAIN, _PRETRAIN_HELP)
    add("demo", "run every stage on central Helsinki, with drawn pictures, and write a report")
    doctor = add("doctor", "check that every node has what a long run needs, and time the encoder")
    for stage in STAGES:
        _add_settings(doctor, stage, _DOCTOR_HELP)
    inspect = add("inspect", "show how a map, photos, labels or a layer would be read")
    inspect.add_argument("file", metavar="FILE", help="the file or folder to inspect")
    inspect.add_argument("--as", dest="kind", choices=["map", "photos", "labels", "layer"], help="the file's kind")
    inspect.add_argument("--column", metavar="NAME", help=_COLUMN_HELP)
    _add_settings(inspect, ROADS, _INSPECT_HELP)
    _add_settings(inspect, INPUTS, {INPUTS.key("unknown"): "as for compute-inputs"})
    add("status", "show what is done, partial and out of date")
    clean = add("clean", "remove the working files and earlier results that garner-ray no longer needs")
    clean.add_argument("--dry-run", action="store_true", help="list the files to remove, but keep them")
    clean.add_argument("--drop-vectors", action="store_true", help="also remove the image vectors that are not in use")
    _add_result_commands(add)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. A value like `-74.1,40.6` is first joined to its flag, or argparse takes it for one."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in ("--bbox", "--road") and re.match(r"-[0-9.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return build_parser().parse_args(joined)


def store_of(arguments: Namespace) -> str:
    return files.absolute(arguments.store) if arguments.store else default_store()


def options_of(arguments: Namespace) -> Choices:
    """Return the choices that were given by their own flags, such as `--steps`."""
    options = config.checked({name: value for name, value in vars(arguments).items() if "." in name})
    return {name: Appended(value) if isinstance(value, list) else value for name, value in options.items()}


def choices_of(arguments: Namespace) -> Choices:
    """Return all the command's choices. Flags override `--set`, which overrides `--config`; repeatable ones append."""
    options, assigned = options_of(arguments), config.from_assignments(arguments.set)
    typed = assigned | options
    for name, flag in ((IMAGES.key("source"), "--images"), (FETCH.key("source"), "--source")):
        if typed.get(name) and typed.get(IMAGES.key("enabled")) is False:
            raise GarnerError(f"{flag} and --no-images contradict each other. Give one of them.")
    # Check `--set` and the options together: alternatives on one command line are an error, not an override.
    config.checked({name: value for part in (assigned, options) for name, value in part.items() if value is not None})
    from_file = config.from_file(arguments.config) if arguments.config else {}
    choices = from_file | assigned | merge_appended(from_file | assigned, options)
    # Drop the file's settings that the command line leaves without effect, such as the encoder with `--no-images`.
    for names, cause, _ in unused_settings(config.resolve(choices), vars(arguments).get("last"), from_file):
        if cause in typed:
            choices = {name: value for name, value in choices.items() if name in typed or name not in names}
    return choices


def setup_of(city: CityStore, arguments: Namespace, base: Choices | None = None) -> Setup:
    """Return the city's setup: its remembered choices, overridden by `base`, and then by the command's choices."""
    before = config.remembered(city) | (base or {})
    return Setup(city, config.resolve(before | config.with_implied(city, before, choices_of(arguments))))


def stored_cities(arguments: Namespace) -> list[CityStore]:
    """Return the city that `--city` names, which must exist, or else all the cities in the store."""
    store = store_of(arguments)
    if arguments.city is None:
        return [CityStore(store, name) for name in list_cities(store)]
    return [existing_city(store, arguments.city)]


def stored_city(arguments: Namespace) -> CityStore:
    cities = stored_cities(arguments)
    if len(cities) != 1:
        names = ", ".join(city.name for city in cities) or "no city"
        raise GarnerError(f"Say which city with --city. The store {store_of(arguments)} has {names}.")
    return cities[0]
