"""The commands and their options, and from those to cities and settings. A `dest` with a dot is a setting."""

import argparse
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, get_args

from garner_ray.errors import GarnerError
from garner_ray.pipeline import GOAL, STAGES, config
from garner_ray.pipeline.lists import Added, added_to
from garner_ray.pipeline.unused import unused_settings
from garner_ray.results import exported_tables
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.store.city import CityStore, default_store, existing_city, list_cities
from garner_ray.version import __version__

_DOCTOR_HELP = {
    IMAGES.key("encoder"): "the encoder to check and time",
    IMAGES.key("enabled"): "leave the encoder out",
    TRAIN.key("workers"): "wait for this many workers (default: those that are up, or else one node)",
}
_INSPECT_HELP = {ROADS.key(name): "as for prepare-roads" for name in ("bbox", "boundary", "network", "fields", "codes")}


def _words(annotation: Any) -> list[str]:
    """Those of any `Literal` within a type."""
    return [word for part in get_args(annotation) for word in ([part] if isinstance(part, str) else _words(part))]


def _add_settings(command: argparse.ArgumentParser, stage: AnyStage, only: dict[str, str] | None = None) -> None:
    """`only` holds the settings to add, with their help."""
    for name, option in stage.settings.options().items():
        if not option.flag or (only is not None and stage.key(name) not in only):
            continue
        field, choices = stage.settings.model_fields[name], option.choices()
        how: dict[str, Any] = {"metavar": option.metavar, "action": "append" if field.default == () else "store"}
        text = " ".join((field.description or "").split())
        if choices := choices or _words(field.annotation):
            text += f" One of: {', '.join(choices)}."
        if field.default == () and option.is_remembered:
            text += f" It adds to what the city has: --set {stage.key(name)}= empties that first."
        if field.default is True:
            how = {"action": "store_false"}
        elif field.default not in (None, ()):
            text += f" Default: {field.default}."
        text = only[stage.key(name)] if only else text.replace("%", "%%")
        command.add_argument(option.flag, dest=stage.key(name), default=argparse.SUPPRESS, help=text, **how)


def _add_result_commands(add: Callable[[str, str], argparse.ArgumentParser]) -> None:
    export = add("export", "write a table, the graph or the model as one file")
    export.add_argument("--table", default="embeddings", choices=list(exported_tables()))
    export.add_argument("--resolution", type=int, metavar="N", help="of the H3 cells of --table cells (default: 8)")
    export.add_argument(
        "--out",
        metavar="FILE",
        required=True,
        help=".parquet, .gpkg, .csv, .npy or .npz; .npz or .dgl for the graph; .safetensors for the model",
    )

    search = add("search", "find the roads most like a road, a photo or a text")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--road", metavar="ID", action="append", help="a road_id; several are one query")
    query.add_argument("--route", metavar="FILE", help="lines, or a table of road_ids, as one query")
    query.add_argument("--queries", metavar="DIR|TABLE", help="a folder of photos, or a table of queries")
    query.add_argument("--photo", metavar="FILE", help="find where it may have been taken")
    query.add_argument("--text", help="a description, for a city with a CLIP encoder")
    search.add_argument("--top", type=int, default=10, metavar="N", help="how many roads (default: 10)")
    search.add_argument("--min-distance-m", type=float, default=0, metavar="M", help="only roads this far from --road")
    search.add_argument("--no-distinct", dest="distinct", action="store_false", help="allow several roads of a place")
    search.add_argument("--out", metavar="FILE", help="also write them, as .parquet, .gpkg or .csv")

    predict = add("predict", "predict a class or a number for every road, from labels on a few")
    predict.add_argument("--labels", metavar="FILE", required=True, help="a table, polygons or lines")
    predict.add_argument("--out", metavar="FILE", required=True, help=".parquet, .gpkg or .csv")
    predict.add_argument("--column", metavar="NAME", help="the labels' column, where there are several")
    predict.add_argument("--encoding", metavar="NAME", help="of the labels' text, such as cp1250")
    predict.add_argument("--kind", default="auto", choices=["auto", "classes", "numbers"])
    predict.add_argument("--coverage", type=float, default=0.9, metavar="P", help="of the intervals (default: 0.9)")
    predict.add_argument("--without", metavar="NAME", action="append", default=[], help="an input to leave out")
    predict.add_argument("--for-city", metavar="NAME", help="predict this city's roads, if it has the same model")
    predict.add_argument("--for-city-labels", metavar="FILE", help="labels on some of that city's roads")

    report = add("report", "write a map of the embeddings, as one HTML file that works offline")
    report.add_argument("--out", metavar="FILE", required=True, help="FILE.html")
    report.add_argument("--credit", metavar="TEXT", action="append", default=[], help="a credit for your own data")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="garner", description="Road embeddings from road networks and street-level photos.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"garner-ray {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--city", metavar="NAME", help="the city's name in the store")
        command.add_argument(
            "--store", metavar="URI", help="a folder or s3:// (default: $GARNER_STORE, or ./garner-store)"
        )
        command.add_argument("--config", metavar="FILE", help="settings in a TOML file")
        command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="any one setting")
        command.add_argument("--json", action="store_true", help="print one JSON summary on stdout")
        return command

    runs = [(stage.command, stage.summary, stage) for stage in STAGES]
    for name, summary, last in [*runs, ("run", "run every stage up to the embeddings", GOAL)]:
        command = add(name, summary)
        command.set_defaults(last=last)
        # It takes the options of the stages that it may run first.
        for stage in STAGES[: STAGES.index(last) + 1]:
            _add_settings(command, stage)
    evaluate = commands.choices[EVALUATE.command]
    evaluate.add_argument("--plot", metavar="FILE", help="draw the sweeps, as .png, .svg or .pdf")
    tables = add("paper-tables", "import the authors' data release, and score every method of the paper on it")
    tables.add_argument("--release", metavar="DIR", required=True, help="the folder that holds singapore/ and nyc/")
    add("demo", "run every stage on central Helsinki, with drawn pictures, and write a report")
    doctor = add("doctor", "check that every node has what a long run needs, and time the encoder")
    for stage in STAGES:
        _add_settings(doctor, stage, _DOCTOR_HELP)
    inspect = add("inspect", "show how a map, photos or labels would be read")
    inspect.add_argument("file", metavar="FILE", help="or a folder")
    inspect.add_argument("--as", dest="kind", choices=["map", "photos", "labels"], help="unless the file shows it")
    inspect.add_argument("--column", metavar="NAME", help="the labels' column, where there are several")
    _add_settings(inspect, ROADS, _INSPECT_HELP)
    add("status", "show what is done, partial and out of date")
    clean = add("clean", "remove the working files and earlier results that garner-ray no longer needs")
    clean.add_argument("--dry-run", action="store_true", help="only list the files that would go")
    clean.add_argument("--drop-vectors", action="store_true", help="also remove the image vectors that are not in use")
    _add_result_commands(add)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """argparse would take a value such as `-74.1,40.6,-73.7,40.9` for an option, unless it is joined to its own."""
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
    """The settings that were given by options of their own."""
    options = config.checked({name: value for name, value in vars(arguments).items() if "." in name})
    return {name: Added(value) if isinstance(value, list) else value for name, value in options.items()}


def choices_of(arguments: Namespace) -> Choices:
    """Options beat `--set`, which beats `--config`. A repeatable option adds to the list that lies beneath it."""
    options, assigned = options_of(arguments), config.from_assignments(arguments.set)
    typed = assigned | options
    for name, flag in ((IMAGES.key("source"), "--images"), (FETCH.key("source"), "--source")):
        if typed.get(name) and typed.get(IMAGES.key("enabled")) is False:
            raise GarnerError(f"{flag} and --no-images contradict each other. Give one of them.")
    # A different setting does not beat one that was typed beside it: the two contradict each other.
    config.checked({name: value for part in (assigned, options) for name, value in part.items() if value is not None})
    from_file = config.from_file(arguments.config) if arguments.config else {}
    choices = from_file | assigned | added_to(from_file | assigned, options)
    # What the command line switches off takes the file's settings for it along, as `--no-images` does its encoder.
    for names, cause, _ in unused_settings(config.resolve(choices), vars(arguments).get("last"), from_file):
        if cause in typed:
            choices = {name: value for name, value in choices.items() if name in typed or name not in names}
    return choices


def setup_of(city: CityStore, arguments: Namespace, beneath: Choices | None = None) -> Setup:
    """What the city remembers, then `beneath`, then the command's choices."""
    before = config.remembered(city) | (beneath or {})
    return Setup(city, config.resolve(before | config.with_implied(city, before, choices_of(arguments))))


def stored_cities(arguments: Namespace) -> list[CityStore]:
    """The city that `--city` names, which must be in the store, or else all that are."""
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
