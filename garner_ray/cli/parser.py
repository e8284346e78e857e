"""Defines the commands and their options. An option whose `dest` has a dot is a setting."""

import argparse
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, get_args

from garner_ray.cli.result_options import COLUMN_HELP, add_result_commands
from garner_ray.errors import GarnerError
from garner_ray.pipeline import GOAL, STAGES
from garner_ray.recipes import PRETRAINING
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.version import __version__

_STORE_HELP = "where results are kept: a folder or an s3:// URI (default: $GARNER_STORE, or ./garner-store)"
_DOCTOR_HELP = {
    IMAGES.key("encoder"): "the encoder to check and time",
    IMAGES.key("enabled"): "skip the check of the encoder",
    TRAIN.key("workers"): "wait for this many workers (default: those that are running, or else one node)",
}
_PRETRAIN_HELP = {
    TRAIN.key("steps"): f"the number of training steps (default: {PRETRAINING['steps']})",
    **{TRAIN.key(name): "as for train" for name in ("workers", "seed")},
}
_INSPECT_HELP = {ROADS.key(name): "as for prepare-roads" for name in ("bbox", "boundary", "network", "fields", "codes")}


class _StoreOnce(argparse.Action):
    """Stores an option's value, and refuses a second one where argparse would keep only the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Namespace, values: Any, option_string: str | None = None
    ) -> None:
        given = vars(namespace).setdefault("given_once", {})
        if given.setdefault(self.dest, values) != values:
            raise GarnerError(
                f"{option_string} takes one value, and is given as {given[self.dest]} and as {values}. Run the "
                "command once for each."
            )
        setattr(namespace, self.dest, values)


def _literals(annotation: Any) -> list[str]:
    """Return the values of any `Literal` within a type."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for part in get_args(annotation) for word in _literals(part)]


def _add_settings(command: argparse.ArgumentParser, stage: AnyStage, only: dict[str, str] | None = None) -> None:
    """Add a stage's options to a command. If given, `only` maps the settings to add to their help texts."""
    for name, option in stage.settings.options().items():
        if not option.flag or (only is not None and stage.key(name) not in only):
            continue
        field = stage.settings.model_fields[name]
        how: dict[str, Any] = {"metavar": option.metavar, "action": "append" if field.default == () else "store"}
        text = " ".join((field.description or "").split())
        choices = option.choices() or _literals(field.annotation)
        if choices:
            text += f" One of: {', '.join(choices)}."
        if field.default == () and option.is_remembered:
            text += f" Appends to the city's remembered list; --set {stage.key(name)}= empties that first."
        if isinstance(field.default, bool):
            how = {"action": "store_false" if field.default else "store_true"}
        elif field.default not in (None, ()):
            text += f" Default: {field.default}."
        text = only[stage.key(name)] if only else text.replace("%", "%%")
        command.add_argument(option.flag, dest=stage.key(name), default=argparse.SUPPRESS, help=text, **how)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands, with the options that each stage's settings declare."""
    description = "Road embeddings from road networks and street-level photos."
    parser = argparse.ArgumentParser(prog="garner", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"garner-ray {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for action in (None, "store"):
            command.register("action", action, _StoreOnce)
        if name in (EVALUATE.command, "sweep", "export"):
            text = "a city's name in the store; repeat it for one table of several (default: all)"
            command.add_argument("--city", dest="cities", metavar="NAME", action="append", help=text)
        else:
            command.add_argument("--city", metavar="NAME", help="the city's name in the store")
        if name in (EVALUATE.command, "sweep"):
            command.add_argument("--out", metavar="FILE", help="write the scores as one table: .csv, .md or .tex")
        command.add_argument("--store", metavar="URI", help=_STORE_HELP)
        command.add_argument("--config", metavar="FILE", help="read settings from this TOML file")
        command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="set any setting by name")
        command.add_argument("--json", action="store_true", help="print one JSON summary on stdout")
        return command

    runs = [(stage.command, stage.summary, stage) for stage in STAGES]
    runs.append(("run", "run every stage up to the embeddings", GOAL))
    runs.append(("download", "fetch the maps, photos and weights that a run needs, for nodes with no network", GOAL))
    for name, summary, last in runs:
        command = add(name, summary)
        command.set_defaults(last=last)
        if last is not EVALUATE:
            text = "many cities: a folder of maps, or a table with a name and a place, bbox, map and photos in each row"
            command.add_argument("--cities", dest="city_list", metavar="DIR|TABLE", help=text)
        if last is not EVALUATE and name != "download":
            text = "change nothing, and give each stage's work, machines, time and storage"
            command.add_argument("--dry-run", action="store_true", help=text)
        if last is GOAL:
            command.add_argument("--run", metavar="NAME", help="keep the result under this name, beside later ones")
        # A command also takes the options of the earlier stages, since it may run them first.
        for stage in STAGES[: STAGES.index(last) + 1]:
            _add_settings(command, stage)
    evaluate = commands.choices[EVALUATE.command]
    text = "score this named run, and not the latest; repeat it for several"
    evaluate.add_argument("--run", dest="runs", metavar="NAME", action="append", help=text)
    evaluate.add_argument("--plot", metavar="FILE", help="plot the parameter sweeps to a .png, .svg or .pdf file")
    sweep = add("sweep", "train a named run for each point of a grid of settings, and score them in one table")
    text = "a setting of graphs, inputs or train with the values to try; repeat it for every combination"
    sweep.add_argument("--grid", metavar="KEY=A,B", action="append", required=True, help=text)
    sweep.add_argument("--name", metavar="PREFIX", help="start the name of each run with this")
    for stage in STAGES:
        _add_settings(sweep, stage)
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
    inspect.add_argument("--column", metavar="NAME", help=COLUMN_HELP)
    _add_settings(inspect, ROADS, _INSPECT_HELP)
    _add_settings(inspect, INPUTS, {INPUTS.key("unknown"): "as for compute-inputs"})
    add("status", "show what is done, partial and out of date")
    clean = add("clean", "remove the working files and earlier results that garner-ray no longer needs")
    clean.add_argument("--dry-run", action="store_true", help="list the files to remove, but keep them")
    clean.add_argument("--drop-vectors", action="store_true", help="also remove the image vectors that are not in use")
    clean.add_argument("--drop-models", action="store_true", help="also remove the models that no run uses")
    add_result_commands(add)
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
