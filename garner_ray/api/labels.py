"""Reads labels onto a city's roads, from whichever form a user gives them in."""

import os
from dataclasses import replace

import pandas as pd

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.api.arguments import Labels
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.labels import assignment
from garner_ray.labels.kinds import column_spellings
from garner_ray.labels.reading import labels_of_frame, read_labels
from garner_ray.readers.columns import plain_name
from garner_ray.store import files


def _road_column(city: EmbeddedCity, column: str | None) -> assignment.Labels:
    """Return a column of the city's own roads as labels."""
    if not column:
        raise GarnerError("Give the labels with --labels, or name a column of the roads to fill in with --column.")
    roads = city.roads.set_index("road_id").drop(columns=["geometry", "osm_way_ids"])
    names = {plain_name(name): name for name in roads}
    name = column if column in roads else names.get(plain_name(column))
    if name is None:
        raise GarnerError(
            f"The roads have no column {column!r}. {did_you_mean(column, roads.columns)} "
            f"Give a file with --labels, or take it from the map with `garner run --road-column {column}`."
        )
    return replace(assignment.labels_by_id(roads[name], city.table), is_road_column=True)


def labels_on_roads(
    city: EmbeddedCity,
    labels: Labels | None,
    *,
    column: str | None,
    kind: str,
    encoding: str | None,
    source: str = "the labels",
) -> tuple[assignment.Labels, str]:
    """Return the labels on the city's roads, and their name in messages: their path, or else `source`.

    Without `labels`, they are the roads' own `column`.
    """
    if labels is None:
        return _road_column(city, column), "the roads"
    wanted = column and plain_name(column)
    spellings = column_spellings(wanted, kind)
    if isinstance(labels, pd.DataFrame):
        given = labels_of_frame(labels, city.table, spellings)
    elif isinstance(labels, str | os.PathLike):
        source = files.absolute(os.fspath(labels))
        given = read_labels(source, city.table, spellings, encoding)
    else:
        values = pd.Series(labels)
        if wanted and wanted != plain_name(values.name or ""):
            raise GarnerError(
                f"column={column!r} chooses among the columns of a file or a frame, and a "
                f"{type(labels).__name__} has no such column. Leave it out, or pass the whole frame."
            )
        return assignment.labels_by_id(values, city.table), source
    if wanted and given.column != wanted:
        raise GarnerError(f"{source} has no column {column!r}. Its values are in {given.column!r}.")
    return given, source
