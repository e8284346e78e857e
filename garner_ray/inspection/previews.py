"""Previews a file as a map, photos, labels or a layer."""

import re
from pathlib import Path

from garner_ray.errors import GarnerError
from garner_ray.inspection.file_kinds import detect_kind
from garner_ray.pipeline import config
from garner_ray.printing import Summary
from garner_ray.readers import columns
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS, InputSettings, Layer
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.store.city import CityStore, existing_city


def _configured_layer(uri: str, settings: InputSettings) -> Layer | None:
    return next((layer for layer in settings.layers if files.is_same(layer.file, uri)), None)


class Inspection:
    """A file to inspect, with the choices to read it by. `city` names a city in the `store` to match it with."""

    def __init__(self, path: str, choices: Choices, *, store: str, city: str | None, column: str | None) -> None:
        self._uri = files.absolute(path)
        if not files.exists(self._uri):
            raise GarnerError(f"{self._uri} does not exist. Check the path.")
        self._choices = choices
        self._store = store
        self._city_name = city
        self._column = column
        self._settings = config.resolve(choices | {ROADS.key("source"): self._uri})
        self._encoding = (
            self._settings.of(IMAGES).encoding
            or self._settings.of(EVALUATE).encoding
            or self._settings.of(ROADS).encoding
        )

    def guess_kind(self) -> str:
        """Return `map`, `photos`, `labels` or `layer`, as the options suggest, or else as the file's content does."""
        if self._column:
            return "labels"
        if _configured_layer(self._uri, self._settings.of(INPUTS)):
            return "layer"
        return detect_kind(self._uri, self._encoding)

    def preview(self, kind: str, *, has_config_file: bool) -> Summary:
        """Return how the file is read as that kind. A config file's codes for other layers are no mistake."""
        if self._column and kind != "labels":
            raise GarnerError(f"--column has no effect on inspect of {kind}. Leave it out, or use --as labels.")
        if kind == "map":
            return ROADS.preview(self._store, self._settings.of(ROADS))
        if kind == "photos":
            return IMAGES.preview(self._uri, self._settings.of(IMAGES))
        if kind == "layer":
            return self._preview_layer(has_config_file)
        return self._preview_labels()

    def _city(self) -> CityStore | None:
        return existing_city(self._store, self._city_name) if self._city_name else None

    def _preview_layer(self, has_config_file: bool) -> Summary:
        """Show the file with the settings of the layer that has it, or else as a new layer that is named after it."""
        city = self._city()
        chosen = self._settings.of(INPUTS)
        settings = config.setup_of(city, self._choices).settings.of(INPUTS) if city else chosen
        name = re.sub(r"^(?=\d|$)|\W", "_", Path(self._uri).name.partition(".")[0])[:40]
        layer = _configured_layer(self._uri, settings) or Layer(name=name, file=self._uri)
        if chosen.unknown and not has_config_file:
            chosen.refuse_codes_of_others([layer.name])
        return INPUTS.preview(settings.with_codes(layer), city)

    def _preview_labels(self) -> Summary:
        from garner_ray.labels.assignment import FUNCTION_COLUMNS, SPEED_COLUMNS
        from garner_ray.labels.reading import describe_labels, read_labels
        from garner_ray.labels.value_column import EVENTS

        spellings = [columns.plain_name(self._column)] if self._column else [*SPEED_COLUMNS, *FUNCTION_COLUMNS, EVENTS]
        by, column = describe_labels(self._uri, spellings, self._encoding)
        data: dict[str, object] = {"by": by, "column": column}
        lines = [f"Took roads from {by}; values from {column}"]
        city = self._city()
        if city:
            roads = city.read_tables(ROADS.required(city).roads)
            labels = read_labels(self._uri, roads, spellings, self._encoding)
            labelled = labels.values.index.nunique()
            data |= {"roads": labelled, "unmatched": labels.unmatched}
            lines.append(f"{labelled:,} of {len(roads):,} roads get a label; {labels.unmatched:,} rows fit no road")
            lines.append("The commonest values: " + ", ".join(labels.values.value_counts().index[:8]))
        else:
            lines.append("Add --city to see which roads they fit")
        return Summary(data, "\n".join(lines))
