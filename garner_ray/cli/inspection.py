"""`garner inspect`: shows how a map, photos, labels or a layer would be read, without Ray and without storing it."""

import re
from argparse import Namespace
from pathlib import Path

from garner_ray.cli.file_kinds import detect_kind
from garner_ray.cli.parser import choices_of, setup_of, store_of, stored_city
from garner_ray.cli.unread import refuse_unread_by_inspect
from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.printing import Summary
from garner_ray.readers import columns
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS, InputSettings, Layer
from garner_ray.stages.roads import ROADS
from garner_ray.store import files


def _configured_layer(uri: str, settings: InputSettings) -> Layer | None:
    return next((layer for layer in settings.layers if files.is_same(layer.file, uri)), None)


def _preview_layer(uri: str, arguments: Namespace, chosen: InputSettings) -> Summary:
    """Show a file with the settings of the layer that has it, or else as a new layer that is named after the file."""
    city = stored_city(arguments) if arguments.city else None
    settings = setup_of(city, arguments).settings.of(INPUTS) if city else chosen
    name = re.sub(r"^(?=\d|$)|\W", "_", Path(uri).name.partition(".")[0])[:40]
    layer = _configured_layer(uri, settings) or Layer(name=name, file=uri)
    if chosen.unknown and not arguments.config:  # A config file also serves the other layers.
        chosen.refuse_codes_of_others([layer.name])
    return INPUTS.preview(settings.with_codes(layer), city)


def _preview_labels(uri: str, arguments: Namespace, encoding: str | None) -> Summary:
    from garner_ray.labels.assignment import FUNCTION_COLUMNS, SPEED_COLUMNS
    from garner_ray.labels.reading import describe_labels, read_labels
    from garner_ray.labels.value_column import EVENTS

    spellings = (
        [columns.plain_name(arguments.column)] if arguments.column else [*SPEED_COLUMNS, *FUNCTION_COLUMNS, EVENTS]
    )
    by, column = describe_labels(uri, spellings, encoding)
    data: dict[str, object] = {"by": by, "column": column}
    lines = [f"Took roads from {by}; values from {column}"]
    if arguments.city:
        city = stored_city(arguments)
        roads = city.read_tables(ROADS.required(city).roads)
        labels = read_labels(uri, roads, spellings, encoding)
        data |= {"roads": labels.values.index.nunique(), "unmatched": labels.unmatched}
        lines.append(f"{data['roads']:,} of {len(roads):,} roads get a label; {labels.unmatched:,} rows fit no road")
        lines.append("The commonest values: " + ", ".join(labels.values.value_counts().index[:8]))
    return Summary(data, "\n".join(lines if arguments.city else [*lines, "Add --city to see which roads they fit"]))


def inspect(arguments: Namespace) -> Summary:
    uri = files.absolute(arguments.file)
    if not files.exists(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    choices = choices_of(arguments)
    settings = config.resolve(choices | {ROADS.key("source"): uri})
    encoding = settings.of(IMAGES).encoding or settings.of(EVALUATE).encoding or settings.of(ROADS).encoding
    kind = arguments.kind or ("labels" if arguments.column else None)
    kind = kind or ("layer" if _configured_layer(uri, settings.of(INPUTS)) else detect_kind(uri, encoding))
    refuse_unread_by_inspect(arguments, kind)
    if kind == "map":
        found = ROADS.preview(store_of(arguments), settings.of(ROADS))
    elif kind == "photos":
        found = IMAGES.preview(uri, settings.of(IMAGES))
    elif kind == "layer":
        found = _preview_layer(uri, arguments, settings.of(INPUTS))
    else:
        found = _preview_labels(uri, arguments, encoding)
    hint = "" if arguments.kind else " (if that is wrong, add --as map, photos, labels or layer)"
    return Summary({"kind": kind} | found.data, f"Read as {kind}{hint}\n{found.text}")
