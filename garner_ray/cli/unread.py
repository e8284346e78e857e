"""Lists the settings that each command reads. All accept `--set` and `--config`, so the others are refused."""

from argparse import Namespace

from garner_ray.cli.arguments import choices_of, stored_cities, typed_choices
from garner_ray.pipeline import STAGES, config
from garner_ray.pipeline.unused import refuse_changes, refuse_unread, refuse_unused
from garner_ray.settings import RUNTIME
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN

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


def _refuse_for_a_finished_city(arguments: Namespace) -> None:
    """Refuse one-run settings, and choices other than those that the city was built with. Its config file passes."""
    choices = choices_of(arguments)
    read: tuple[str, ...] = ()
    if arguments.command == "clean":
        read = (RUNTIME.key("wait_s"),)
    elif arguments.command == "search" and str(choices.get(IMAGES.key("encoder"))).startswith("/"):
        read = (IMAGES.key("encoder"),)  # It says where the encoder's folder is now.
    typed = typed_choices(arguments)
    for_one_run = {name: value for name, value in typed.items() if not config.option_of(name).is_remembered}
    refuse_unread(for_one_run, read, arguments.command)
    if choices:
        unread = {name: value for name, value in choices.items() if name not in read}
        for city in stored_cities(arguments):
            refuse_changes(city, unread, arguments.command)


def refuse_unread_by_inspect(arguments: Namespace, kind: str) -> None:
    """Raise an error for a setting on the command line that has no part in reading a file of this kind."""
    refuse_unread(typed_choices(arguments), _READ_BY_INSPECT[kind], f"{arguments.command} of {kind}")


def refuse_unread_settings(arguments: Namespace) -> None:
    """Raise an error for a setting that the command would ignore. A config file may hold those of other commands."""
    if arguments.command in _FINISHED_CITY_COMMANDS:
        _refuse_for_a_finished_city(arguments)
    elif arguments.command == "doctor":
        typed = typed_choices(arguments)
        refuse_unread(typed, _READ_BY_DOCTOR, arguments.command)
        refuse_unused(config.resolve(typed), None, typed)
    elif arguments.command == "pretrain":
        refuse_unread(typed_choices(arguments), _READ_BY_PRETRAIN, arguments.command)
    elif "last" in arguments and arguments.last is not EVALUATE:
        # A later stage's setting is accepted if the city remembers it for that stage's next run.
        may_run = STAGES[: STAGES.index(arguments.last) + 1]
        read = (*config.remembered_names(), RUNTIME.key(""), *(stage.key("") for stage in may_run))
        refuse_unread(typed_choices(arguments), read, arguments.command)
