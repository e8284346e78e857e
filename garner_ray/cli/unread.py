"""Refuses the settings that a command would ignore, since every command accepts `--set` and `--config`."""

from argparse import Namespace

from garner_ray.cli.parser import choices_of, options_of, stored_cities
from garner_ray.errors import GarnerError
from garner_ray.evaluation.studies import READ_FOR_A_RUN
from garner_ray.pipeline import config
from garner_ray.pipeline.unused import refuse_unused
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import runs

_FINISHED_CITY_COMMANDS = (
    "export", "search", "predict", "report", "clean", "diff", "runs", "compare", "types", "survey", "embed",
)  # fmt: skip
_READ_BY_DOCTOR = (
    RUNTIME.key(""), TRAIN.key("workers"), *map(IMAGES.key, ("source", "enabled", "encoder", "batch_size")),
)  # fmt: skip
_READ_BY_PRETRAIN = (
    RUNTIME.key(""),
    *map(TRAIN.key, ("steps", "workers", "seed", "sample_size", "learning_rate", "patience", "checkpoint_s")),
)
_READ_BY_INSPECT = {
    "map": tuple(ROADS.key(name) for name in ROADS.settings.model_fields if name != "source"),
    "photos": (IMAGES.key("encoding"),),
    "labels": tuple(stage.key("encoding") for stage in (ROADS, IMAGES, EVALUATE)),
    "layer": (INPUTS.key("layers"), INPUTS.key("unknown")),
}


def _refuse(arguments: Namespace, choices: Choices, read: tuple[str, ...], what: str = "") -> None:
    """Raise an error for any choice whose name starts with none of the prefixes in `read`."""
    for name, value in choices.items():
        if value is not None and not name.startswith(read):
            raise GarnerError(f"{config.display_name(name)} has no effect on {arguments.command}{what}. Leave it out.")


def _from_command_line(arguments: Namespace) -> Choices:
    """Return the choices on the command line. The config file is left out, since it serves all commands."""
    return config.from_assignments(arguments.set) | options_of(arguments)


def _refuse_changes(arguments: Namespace) -> None:
    """Refuse choices that differ from those that a finished city was built with. Its own config file passes."""
    read: tuple[str, ...] = (RUNTIME.key("wait_s"),) if arguments.command == "clean" else ()
    choices = choices_of(arguments)
    stored = {name for name, how in config.options().items() if how.is_remembered}
    if arguments.command == "search" and str(choices.get(IMAGES.key("encoder"))).startswith("/"):
        read = (IMAGES.key("encoder"),)  # It says where the encoder's folder is now.
    _refuse(arguments, {name: one for name, one in _from_command_line(arguments).items() if name not in stored}, read)
    for city in stored_cities(arguments) if choices else ():
        before = config.remembered(city)
        then = config.resolve(before)
        now = config.resolve(before | choices)
        for name in sorted(stored.intersection(choices).difference(read)):
            section, _, field = name.partition(".")
            if getattr(then[section], field) != getattr(now[section], field):
                raise GarnerError(
                    f"{name} has no effect on {arguments.command}, which takes {city.name} as it was built. Leave it "
                    f"out, or first give it to: garner run {city.options()}"
                )


def refuse_unread_by_inspect(arguments: Namespace, kind: str) -> None:
    _refuse(arguments, _from_command_line(arguments), _READ_BY_INSPECT[kind], f" of {kind}")
    if arguments.column and kind != "labels":
        raise GarnerError(f"--column has no effect on inspect of {kind}. Leave it out, or use --as labels.")


def refuse_unread(arguments: Namespace) -> None:
    if arguments.command in _FINISHED_CITY_COMMANDS:
        _refuse_changes(arguments)
    elif arguments.command == "doctor":
        _refuse(arguments, typed := _from_command_line(arguments), _READ_BY_DOCTOR)
        refuse_unused(config.resolve(typed), None, typed)
    elif arguments.command == "pretrain":
        _refuse(arguments, _from_command_line(arguments), _READ_BY_PRETRAIN)
    elif arguments.command == EVALUATE.command and runs.is_named(arguments.run):
        _refuse(arguments, _from_command_line(arguments), READ_FOR_A_RUN, f" of the run {arguments.run}")
    elif "last" in arguments and arguments.last is not EVALUATE:
        # A later stage's setting is accepted if the city remembers it for that stage's next run.
        kept = tuple(name for name, how in config.options().items() if how.is_remembered)
        _refuse(arguments, _from_command_line(arguments), (*kept, RUNTIME.key(""), arguments.last.key("")))
