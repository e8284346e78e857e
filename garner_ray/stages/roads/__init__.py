"""prepare-roads: turns a map into directed roads and the links between them, sharded by H3 cell."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, field_validator

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.printing import Summary
from garner_ray.settings import Choices, Names, Option, Pairs, Section, TextEncoding
from garner_ray.stages.declaration import Exports, Result, Run, Setup, Stage, Staleness, error_with_options
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

Network = Literal["drive", "walk", "bike", "all"]
ROAD_COLUMNS = (
    "road_id", "u", "v", "name", "highway", "oneway", "lanes", "maxspeed_kph", "bridge", "tunnel", "junction", "access",
    "length_m", "osm_way_ids", "h3", "geometry",
)  # fmt: skip
"""The built-in columns of the roads' table. Any other column is passed through from the user's file."""
FIELDS = (
    "name", "highway", "oneway", "lanes", "maxspeed", "bridge", "tunnel", "roundabout", "junction", "access", "level",
    "osm_id", "from", "to",
)  # fmt: skip
_ID_FIELDS = ("osm_id", "from", "to")
# Road classes, most important first. Where merged ways disagree, the earlier class wins.
HIGHWAY_CLASSES = (
    "motorway", "trunk", "primary", "secondary", "tertiary",
    "motorway_link", "trunk_link", "primary_link", "secondary_link", "tertiary_link",
    "unclassified", "residential", "living_street", "busway", "service",
    "pedestrian", "cycleway", "footway", "path", "track", "steps",
)  # fmt: skip
_ALLOWED_MEANINGS: dict[str, tuple[str, ...]] = {"oneway": ("forward", "backward", "both"), "highway": HIGHWAY_CLASSES}
_ALLOWED_MEANINGS |= dict.fromkeys(("bridge", "tunnel", "roundabout"), ("yes", "no"))
OWN_SUFFIX = "_own"
"""Suffix for a user's column whose name clashes with a built-in one."""
_BBOX_ADVICE = "Write four numbers in degrees, as west,south,east,north"
_AREA_SETTINGS = ("roads.place", "roads.bbox", "roads.boundary")
_BUILT_IN_PLACES = {"nyc": "New York City, New York, United States", "singapore": "Singapore"}


class RoadSettings(Section):
    """Where a city's roads come from, and how to read them."""

    source: Annotated[str | None, Option("--roads", "FILE", is_file=True, of_one_city=True)] = None
    """The map: an OSM, GraphML or Overture file, or any line layer. By default, an OSM extract is downloaded."""
    place: Annotated[str | None, Option("--place", "NAME")] = None
    """The city's area, by its name in OpenStreetMap, such as 'Lyon, France'."""
    bbox: Annotated[str | None, Option("--bbox", "W,S,E,N", of_one_city=True)] = None
    """The city's area, as a bounding box in degrees: `west,south,east,north`."""
    boundary: Annotated[str | None, Option("--boundary", "FILE", is_file=True, of_one_city=True)] = None
    """The city's area, as a file of polygons."""
    network: Annotated[Network, Option("--network", "NAME")] = "drive"
    """Which ways of an OSM or Overture file to keep. Other files are kept whole, and `walk` makes them two-way."""
    layer: str | None = None
    """The layer to read, for a GIS file with several line layers."""
    columns: Annotated[Names, Option("--road-column", "NAME")] = ()
    """A further column of a GIS or GraphML map, or a tag of an OSM map, to use as an input of the model."""
    fields: Annotated[Pairs, Option("--road-field", "FIELD=COLUMN", of_one_city=True)] = ()
    """The column of a GIS map that holds a road field, such as `oneway=DIR`. An empty column name skips the field."""
    codes: Annotated[Pairs, Option("--road-code", "FIELD.CODE=MEANING", of_one_city=True)] = ()
    """The meaning of a code in a GIS map's field, such as `oneway.2=backward` or `highway.A1=primary`."""
    speed_unit: Literal["kph", "mph"] | None = None
    """The unit of a GIS map's bare speed limits. By default km/h, or mph if the column's name ends in `mph`."""
    encoding: TextEncoding = None
    """The text encoding of a Shapefile or CSV map, such as `cp1250`."""
    repair: bool = True
    """Whether lines without junction ids are cut and joined where they meet."""
    snap_m: float | None = Field(default=None, ge=0, le=100)
    """The distance within which a dangling end snaps to another line. The default is 1 m."""
    cut_crossings: bool = False
    """Whether lines that cross on the same level form a junction, even without a shared vertex."""
    refresh: Annotated[bool, Option("--refresh-roads", affects_result=False, is_remembered=False)] = False
    """Download the latest OSM extract, if it differs from the stored one. This choice is not remembered."""
    largest_download_gb: Annotated[float, Option(affects_result=False)] = Field(default=2, gt=0)
    """The size limit for a download of OSM extracts, in GB."""
    shard_roads: int = Field(default=16_000, ge=16)
    """The approximate number of roads in a shard."""

    @field_validator("bbox", mode="before")
    @classmethod
    def _parse_bbox(cls, given: object) -> str | None:
        if given is None:
            return None
        try:
            typed = unicodedata.normalize("NFKC", str(given)).replace("\N{MINUS SIGN}", "-")
            west, south, east, north = map(float, typed.strip("[]() ").split(","))
        except ValueError:
            raise ValueError(_BBOX_ADVICE) from None
        if not (-90 <= south < north <= 90 and abs(west) <= 180 and abs(east) <= 180 and west != east):
            raise ValueError(_BBOX_ADVICE)
        if 0 < west - east < 180:
            raise ValueError("Its west lies east of its east. Write west,south,east,north")
        return f"{west},{south},{east},{north}"

    @field_validator("fields")
    @classmethod
    def _known_fields(cls, given: Pairs) -> Pairs:
        names = [name for name, _ in given]
        for name in names:
            if name not in FIELDS:
                raise ValueError(f"There is no field {name!r}. {did_you_mean(name, FIELDS)}")
        if ("from" in names) != ("to" in names):
            raise ValueError("Name the columns of both from and to")
        return given

    @field_validator("codes")
    @classmethod
    def _known_meanings(cls, given: Pairs) -> Pairs:
        for key, meaning in given:
            name, dot, _ = key.partition(".")
            if not dot or name not in FIELDS or name in _ID_FIELDS:
                raise ValueError(f"Write a field and its code, as in oneway.FT=forward. {did_you_mean(name, FIELDS)}")
            if name in _ALLOWED_MEANINGS and meaning not in _ALLOWED_MEANINGS[name]:
                raise ValueError(f"{key} cannot mean {meaning!r}. {did_you_mean(meaning, _ALLOWED_MEANINGS[name])}")
        return given

    def refuse_gis_settings(self, label: str, *, is_osm: bool = False) -> None:
        """Raise an error if a setting for GIS files is given for the OSM or Overture file `label`."""
        if self.columns and not is_osm:
            raise GarnerError(
                f"--road-column needs an OSM, GIS or GraphML file, and {label} is from Overture. "
                "Give your values as lines with --layer NAME=FILE."
            )
        for name in ("fields", "codes", "speed_unit", "encoding", "snap_m", "cut_crossings"):
            if getattr(self, name):
                raise GarnerError(f"roads.{name} is for GIS files, and {label} is from OSM or Overture. Leave it out.")

    def refuse_unless_default(self, names: Sequence[str], reason: str) -> None:
        """Raise an error if any of the named settings, which have no effect for `reason`, differs from its default."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                advice = f"Leave it out, or take it back: --set roads.{name}="
                raise GarnerError(f"roads.{name} has no effect, because {reason}. {advice}")

    @property
    def has_area(self) -> bool:
        """Whether a place, a bounding box or a boundary limits the city."""
        return bool(self.place or self.bbox or self.boundary)

    @property
    def is_chosen(self) -> bool:
        """Whether the settings say where the roads are to come from."""
        return bool(self.source) or self.has_area


class Roads(Result, frozen=True):
    """A city's directed roads, their attributes and the links between them, all in the same shards."""

    roads: Shards
    attributes: Shards
    vocabulary: list[str]
    """The name of each value in a road's `attributes` vector."""
    columns: Shards = []
    """The user's columns that `--road-column` names, as text."""
    junctions: Shards
    topology: Shards
    topology_reversed: Shards
    area: list[int]
    """The coarse H3 cells that hold roads."""
    extract: str | None = None
    """The path of the downloaded map, relative to the store. None if the map is the user's."""
    extracts: list[str] = []
    """The paths of the extracts that the downloaded map was made from. On a border, it is merged from several."""
    segments_outside_the_network: int | None = None
    """How many segments of an Overture map the choice of network left out. None for other formats."""

    def __len__(self) -> int:
        return sum(file.rows for file in self.roads)


class PrepareRoads(Stage[RoadSettings, Roads]):
    """The stage that reads or downloads a map, and stores its directed roads."""

    name = "roads"
    command = "prepare-roads"
    settings = RoadSettings
    result = Roads
    summary = "read or download a map into directed roads, sharded by H3 cell"
    headline = ("{roads:,} roads", "{length_km:,.0f} km", "{links:,} links")
    remarks = {
        "unreadable_maxspeed": "unreadable speed limits",
        "unreadable_lanes": "unreadable lane counts",
        "ways_cut_at_absent_nodes": "ways cut at absent nodes",
        "ways_of_unknown_class": "ways of unknown classes left out",
        "features_without_a_line": "features without a line",
        "lines_without_length": "lines without length left out",
        "repeated_lines": "repeated lines left out",
        "cuts_at_junctions": "cuts made where lines meet",
        "ends_joined": "loose ends joined",
        "pieces_joined": "fewer pieces for that",
        "segments_outside_the_network": "segments outside the network",
    }
    version = 4
    alternatives = tuple((name,) for name in _AREA_SETTINGS)

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.roads.work import prepare_roads

        return prepare_roads(run.executor, run.settings.of(self), run.source_ids["source"])

    def verify(self, setup: Setup, result: Roads) -> Staleness | None:
        return Staleness("unchecked", "--refresh-roads") if setup.settings.of(self).refresh else None

    def preview(self, store: str, settings: RoadSettings) -> Summary:
        """Summarise how a map would be read, without building a city from it."""
        from garner_ray.stages.roads.preview import preview_map

        return preview_map(store, settings)

    def city_name(self, choices: Choices) -> str | None:
        """Derive a city name from `--place`, if it is given: 'Lyon, France' gives `lyon`."""
        place = (choices.get("roads.place") or "").partition(",")[0]
        return re.sub(r"\W+", "-", place.lower()).strip("-")[:64] or None

    def map_file(self, setup: Setup) -> str | None:
        """Return the path of the map that the roads came from, whether downloaded or the user's."""
        extract = setup.result(self).extract
        return f"{setup.city.store}/{extract}" if extract else setup.settings.of(self).source

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        if choices.get("roads.source"):
            return dict.fromkeys(_AREA_SETTINGS)  # A new map is used whole, unless an area is given with it.
        is_chosen = any((remembered | choices).get(name) for name in ("roads.source", *_AREA_SETTINGS))
        return {"roads.place": _BUILT_IN_PLACES[city.name]} if city.name in _BUILT_IN_PLACES and not is_chosen else {}

    def check(self, setup: Setup, choices: Choices) -> None:
        settings = setup.settings.of(self)
        if settings.refresh and settings.source:
            raise GarnerError(
                f"--refresh-roads (roads.refresh) has no effect, because the map is a file of yours, "
                f"{settings.source}. Leave it out: every run notices a change to that file."
            )
        if not settings.is_chosen:
            options = {
                f"--place {shlex.quote(setup.city.name.replace('-', ' '))}": "by its name in OpenStreetMap",
                "--bbox WEST,SOUTH,EAST,NORTH": "or --boundary FILE",
                "--roads FILE": "your own map",
            }
            raise error_with_options(setup.city, "has no roads yet", "run", options)

    def files_for_workers(self, setup: Setup) -> list[str]:
        """Return only the map. The boundary file is read by the driver."""
        return [uri for uri in super().files_for_workers(setup) if uri == setup.settings.of(self).source]

    def exports(self) -> Exports[Roads]:
        return {"roads": lambda city, result: city.each_table(result.roads)}


ROADS = PrepareRoads()
