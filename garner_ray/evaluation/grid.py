"""A sweep's grid of settings, and the name of the run for each of its points."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.settings import Choices
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.train import TRAIN
from garner_ray.store.manifest import fingerprint

Grid = Mapping[str, Sequence[Any]]
"""The values to try for each setting, by its dotted name. None stands for a setting's default."""
SWEPT_SECTIONS = tuple(stage.key("") for stage in (GRAPHS, INPUTS, TRAIN))
MAX_POINTS = 1000
_MAX_NAME = 64


def parse_grid(options: Sequence[str]) -> Grid:
    """Parse options such as `train.dim=64,128`. An empty value is the setting's default."""
    grid: dict[str, list[str | None]] = {}
    for option in options:
        name, equals, values = option.partition("=")
        if not equals:
            raise GarnerError(f"--grid {option!r} has no values. Write it as in --grid train.dim=64,128.")
        grid.setdefault(name.strip(), []).extend(value.strip() or None for value in values.split(","))
    return grid


def _run_name(point: Choices, prefix: str | None) -> str:
    """Return a name such as `paper_dim-64`. One that would be too long ends in a checksum of the point."""
    parts = [prefix] if prefix else []
    for name, value in point.items():
        words = "default" if value is None else ".".join(map(str, value)) if isinstance(value, list) else str(value)
        parts.append(words if name == TRAIN.key("recipe") else f"{name.partition('.')[2]}-{words}")
    name = re.sub(r"[^\w.-]+", "-", "_".join(parts))
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}-{fingerprint(point)[:8]}"


def grid_points(grid: Grid, prefix: str | None) -> dict[str, Choices]:
    """Return the choices of each combination of the grid's values, by the name of its run."""
    if not grid or not all(map(len, grid.values())):
        raise GarnerError("A sweep needs a setting with some values, as in --grid train.dim=64,128.")
    count = math.prod(map(len, grid.values()))
    if count > MAX_POINTS:
        raise GarnerError(f"The grid has {count:,} points, and the limit is {MAX_POINTS:,}. Give fewer values.")
    typed = {name: [config.checked({name: value})[name] for value in values] for name, values in grid.items()}
    for name in grid:
        # The starting network counts as a source, and so not as a setting that affects the result.
        shapes_model = config.option_of(name).affects_result or name == TRAIN.key("pretrained")
        if not (name.startswith(SWEPT_SECTIONS) and shapes_model):
            raise GarnerError(
                f"A sweep cannot vary {name}. It varies the settings of graphs, inputs and train that shape a model. "
                "For another map or other photos, use `garner run --run NAME`."
            )
    points: dict[str, Choices] = {}
    for values in product(*typed.values()):
        point = dict(zip(grid, values, strict=True))
        name = _run_name(point, prefix)
        if name.casefold() in map(str.casefold, points):
            raise GarnerError(f"Two points of the grid would both be the run {name}. Give each value once.")
        points[name] = point
    return points
