"""compute-inputs: describes each road by its network, its surroundings, its photos and the user's own data."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_serializer

from garner_ray.columns.named import Columns
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.printing import Summary
from garner_ray.settings import Choices, Names, Option, Section, TextEncoding, parse_named_files
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage, require_file
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROAD_COLUMNS, ROADS
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

ROAD_COLUMNS_KIND = "columns"
"""The kind of input that `--road-column` gives."""
_MAX_PHRASE_LENGTH = 100
ALL_COLUMNS = "*"
"""Stands for every column of a file, where codes are given by column."""


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _parse_codes(given: Any) -> Any:
    """Return a list of codes as text, from a config file's numbers or from one comma-separated string."""
    listed = _as_list(given)
    if not all(isinstance(one, str | int | float) for one in listed):
        return given
    return [code.strip() for one in listed for code in str(one).split(",") if code.strip()]


Codes = Annotated[tuple[str, ...], BeforeValidator(_parse_codes)]
"""Words or numbers that stand for an unknown value. `not:999` says that 999 is a real value."""


class Layer(BaseModel, extra="forbid", frozen=True):
    """A user's file of shapes, of pixels or of values by road, and how to read it."""

    name: str = Field(pattern=r"^[^\W\d]\w{0,39}$")
    file: str = Field(min_length=1)
    layer: str | None = None
    columns: Names | None = None
    """The columns to read. By default, every numeric column that is not an id."""
    unknown: Codes | dict[str, Codes] = ()
    """Codes that stand for an unknown value, such as -999: in every column or band, or by its name."""
    classes: bool | None = None
    """Whether a raster's values are class codes. By default, the raster itself shows that."""
    encoding: TextEncoding = None
    """The text encoding of a Shapefile or a CSV file, such as `cp1250`."""

    @model_serializer(mode="wrap")
    def _without_unset_options(self, serialize: Any) -> dict[str, Any]:
        """Leave out the options that are not set, which the manifests and settings of earlier releases lack too."""
        unset = {name for name in ("unknown", "classes", "encoding") if getattr(self, name) in (None, ())}
        return {name: value for name, value in serialize(self).items() if name not in unset}

    @property
    def codes(self) -> dict[str, tuple[str, ...]]:
        """The codes for unknown by column, and under `ALL_COLUMNS` those of every column."""
        if isinstance(self.unknown, dict):
            return self.unknown
        return {ALL_COLUMNS: self.unknown} if self.unknown else {}


class InputSettings(Section):
    """Which inputs to add to those that every road has, and which to withhold."""

    without: Annotated[Names, Option("--without", "NAME")] = ()
    """Inputs to withhold from the model: a kind such as `surroundings`, or a column name's prefix such as `lanes`."""
    osm: Annotated[str | None, Option("--surroundings", "FILE", is_file=True, of_one_city=True)] = None
    """An OSM file to take the surroundings from. By default, the roads' own map, if it is an OSM file."""
    layers: Annotated[tuple[Layer, ...], Option("--layer", "NAME=FILE", of_one_city=True)] = ()
    """A named file of your own: shapes or a raster to summarise around each road, or values and vectors by road id."""
    unknown: Annotated[tuple[str, ...], Option("--unknown", "NAME=CODE", of_one_city=True)] = ()
    """A code for an unknown value in a layer or a column: `census=-999`, `census.rank=-999` or `columns.width=0`."""
    phrases: Annotated[tuple[str, ...], Option("--phrase", "TEXT")] = ()
    """Something to look for in the photos, such as `bicycle racks`. It becomes a column. It needs a CLIP encoder."""

    @field_validator("phrases", mode="before")
    @classmethod
    def _parse_phrases(cls, given: Any) -> Any:
        phrases = [" ".join(str(one).split()) for one in _as_list(given)]
        if not all(re.search(r"[^\W_]", phrase) and len(phrase) <= _MAX_PHRASE_LENGTH for phrase in phrases):
            raise ValueError(f"Give each phrase some words, in up to {_MAX_PHRASE_LENGTH} characters")
        return phrases

    @field_validator("unknown", mode="before")
    @classmethod
    def _parse_unknown(cls, given: Any) -> Any:
        """Return one `NAME=CODE` for each code, from such strings or from a config file's table."""
        if isinstance(given, dict):
            pairs = [(name, codes) for name, codes in given.items() if not isinstance(codes, dict)]
            for name, by_column in given.items():
                if isinstance(by_column, dict):
                    pairs += [(f"{name}.{column}", codes) for column, codes in by_column.items()]
        else:
            assignments = (str(one).partition("=") for one in _as_list(given))
            pairs = [(name, codes) for name, _, codes in assignments]
        if not all(name.strip() and _parse_codes(codes) for name, codes in pairs):
            raise ValueError("Name a layer or a column and its code, as in --unknown census.rank=-999")
        return [f"{name.strip()}={code}" for name, codes in pairs for code in _parse_codes(codes)]

    @field_validator("layers", mode="before")
    @classmethod
    def _parse_layers(cls, given: Any) -> Any:
        def refuse(file: str) -> str:
            raise ValueError("Give each layer a name, as in --layer trees=trees.gpkg")

        return parse_named_files(given, refuse)

    @field_validator("layers")
    @classmethod
    def _distinct(cls, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
        if len({layer.name for layer in layers}) < len(layers):
            raise ValueError("Give each layer a name of its own")
        return layers

    def codes(self, kind: str) -> dict[str, tuple[str, ...]]:
        """Return the codes that `unknown` declares for a layer or for the road columns, as `Layer.codes` does."""
        found: dict[str, tuple[str, ...]] = {}
        for name, code in (one.split("=", 1) for one in self.unknown):
            owner, _, column = name.partition(".")
            if owner == kind:
                found[column or ALL_COLUMNS] = (*found.get(column or ALL_COLUMNS, ()), code)
        return found

    def with_codes(self, layer: Layer) -> Layer:
        """Return a layer with the codes that `unknown` declares for it, as well as its own."""
        own = layer.codes
        added = self.codes(layer.name)
        codes = {name: own.get(name, ()) + added.get(name, ()) for name in own | added}
        is_by_column = any(name != ALL_COLUMNS for name in codes)
        return layer.model_copy(update={"unknown": codes if is_by_column else codes.get(ALL_COLUMNS, ())})

    def refuse_codes_of_others(self, kinds: Sequence[str]) -> None:
        """Raise an error if `unknown` names anything but these layers or kinds of input."""
        for one in self.unknown:
            name = one.partition("=")[0].partition(".")[0]
            if name not in kinds:
                advice = did_you_mean(name, kinds) if kinds else "Leave it out, or add --layer or --road-column."
                raise GarnerError(f"--unknown {one} names no layer or road column. {advice}")

    def inputs(self) -> dict[str, Any]:
        """Return the settings that the result depends on, without the layers' paths: their content is compared."""
        return super().inputs() | {"layers": [one.model_dump(mode="json", exclude={"file"}) for one in self.layers]}


class Inputs(Result, frozen=True):
    """The named columns that describe each road to the model."""

    columns: list[Columns]
    withheld: list[str]
    """The names of the columns that were computed and left out, and of the kinds that were not computed."""
    roads: Shards
    weighted: Shards | None = None
    """Each road's weighted mean photo vector, without unusable photos. None unless single photos were matched."""


def _export_table(city: CityStore, result: Inputs) -> Iterator[pa.Table]:
    for shard, file in enumerate(result.roads):
        roads = city.read_table(file)
        values = {
            name: pa.array(column, from_pandas=True)
            for part in result.columns
            for name, column in zip(part.names, part.read(city, shard, file.rows).T.copy(), strict=True)
        }
        own = {name: roads[name] for name in roads.column_names if name not in (*ROAD_COLUMNS, *values)}
        yield pa.table({"road_id": roads["road_id"], **values, **own, "geometry": roads["geometry"]})


def _export_phrases(city: CityStore, result: Inputs) -> Iterator[pa.Table]:
    columns = [part for part in result.columns if part.kind == "phrases"]
    if not columns:
        raise GarnerError(f"{city.name} has no phrases. They need photos from a CLIP encoder: see --phrase.")
    return _export_table(city, result.model_copy(update={"columns": columns}))


class ComputeInputs(Stage[InputSettings, Inputs]):
    """The stage that computes each kind of input for every road."""

    name = "inputs"
    command = "compute-inputs"
    settings = InputSettings
    result = Inputs
    summary = "describe each road by its network, its surroundings and your own layers"
    headline = ("{columns:,} columns of {kinds} kinds",)
    remarks = {
        "shapes_without_nodes": "OSM shapes left out for absent nodes",
        "unusable_matches": "matches of dark, blurred, indoor or windscreen photos left out",
    }
    also_reads = (ROADS.key("columns"),)
    is_optional = True
    version = 2
    keeps_earlier_tables = True
    unused_because = "the city's recipe does not read it"

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.inputs.work import compute_inputs

        settings = run.settings.of(self)
        layers = tuple(map(settings.with_codes, settings.layers))
        return compute_inputs(replace(run, settings=run.settings.changed(self, layers=layers)))

    def is_raster(self, uri: str) -> bool:
        """Whether a file would be read as a raster, and not as shapes or a table."""
        from garner_ray.stages.inputs.rasters.sampling import is_raster

        return is_raster(uri)

    def preview(self, layer: Layer, city: CityStore | None) -> Summary:
        """Summarise how a layer would be read and, given a city, which of its roads it covers."""
        from garner_ray.stages.inputs.layers.preview import preview_layer

        return preview_layer(layer, city)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [ROADS, GRAPHS]

    def sources(self, setup: Setup) -> dict[str, str | None]:
        """Return the layers and the OSM file, whose buildings and shops can change while its roads do not."""
        settings = setup.settings.of(self)
        osm = None if "surroundings" in settings.without else settings.osm or ROADS.map_file(setup)
        return {"osm": osm} | {f"layer {one.name}": one.file for one in settings.layers}

    def normalise_choices(self, choices: Choices, folder: str) -> Choices:
        key = self.key("layers")
        layers = choices.get(key)
        return {key: [one | {"file": files.absolute(one["file"], folder)} for one in layers]} if layers else {}

    def check(self, setup: Setup, choices: Choices) -> None:
        settings = setup.settings.of(self)
        if choices.get(self.key("layers")):
            from garner_ray.stages.inputs.work import KINDS

            for layer in settings.layers:
                if layer.name in KINDS:
                    raise GarnerError(f"Give each layer a name of its own, and none of {', '.join(KINDS)}.")
                require_file(self, "layers", layer.file)
        if choices.get(self.key("unknown")):
            kinds = [layer.name for layer in settings.layers]
            if setup.settings.of(ROADS).columns:
                kinds.append(ROAD_COLUMNS_KIND)
            settings.refuse_codes_of_others(kinds)
        if choices.get(self.key("phrases")) and {"photos", "phrases"} & set(settings.without):
            raise GarnerError("--phrase has no effect, because --without withholds it. Leave out one of them.")
        if choices.get(self.key("osm")) and "surroundings" in settings.without:
            raise GarnerError("--surroundings and --without surroundings contradict each other. Give one of them.")

    def files_for_workers(self, setup: Setup) -> list[str]:
        layers = [require_file(self, "layers", one.file) for one in setup.settings.of(self).layers]
        return super().files_for_workers(setup) + layers

    def exports(self) -> Exports[Inputs]:
        return {"inputs": _export_table, "phrases": _export_phrases}


INPUTS = ComputeInputs()
