"""prepare-roads: from a map to directed roads and their links, in shards of H3 cells."""

import math
import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, field_validator

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.printing import Summary
from garner_ray.settings import Choices, Names, Option, Pairs, Section, TextEncoding
from garner_ray.stages.declaration import Exports, Result, Run, Setup, Stage, offer
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

Network = Literal["drive", "walk", "bike", "all"]
ROAD_COLUMNS = (
    "road_id", "u", "v", "name", "highway", "oneway", "lanes", "maxspeed_kph", "bridge", "tunnel", "junction", "access",
    "length_m", "osm_way_ids", "h3", "geometry",
)  # fmt: skip
"""Any other column of the roads is the user's own."""
FIELDS = (
    "name", "highway", "oneway", "lanes", "maxspeed", "bridge", "tunnel", "roundabout", "junction", "access", "level",
    "osm_id", "from", "to",
)  # fmt: skip
# Most important first: where merged ways disagree, the first of these wins.
HIGHWAY_CLASSES = (
    "motorway", "trunk", "primary", "secondary", "tertiary",
    "motorway_link", "trunk_link", "primary_link", "secondary_link", "tertiary_link",
    "unclassified", "residential", "living_street", "busway", "service",
    "pedestrian", "cycleway", "footway", "path", "track", "steps",
)  # fmt: skip
_MEANINGS: dict[str, tuple[str, ...]] = {"oneway": ("forward", "backward", "both"), "highway": HIGHWAY_CLASSES}
_MEANINGS |= dict.fromkeys(("bridge", "tunnel", "roundabout"), ("yes", "no"))
OWN_SUFFIX = "_own"
"""Of a column of the user's whose name one of ours has too."""
_AREAS = ("roads.place", "roads.bbox", "roads.boundary")
_BUILT_IN_PLACES = {"nyc": "New York City, New York, United States", "singapore": "Singapore"}


class RoadSettings(Section):
    source: Annotated[str | None, Option("--roads", "FILE", is_file=True, of_one_city=True)] = None
    """An OSM, GraphML or Overture file, or any line layer. Without one, the area's OSM extract is downloaded."""
    place: Annotated[str | None, Option("--place", "NAME")] = None
    """The city's area, by its name in OpenStreetMap, such as 'Lyon, France'."""
    bbox: Annotated[str | None, Option("--bbox", "W,S,E,N", of_one_city=True)] = None
    """The city's area, as `west,south,east,north`."""
    boundary: Annotated[str | None, Option("--boundary", "FILE", is_file=True, of_one_city=True)] = None
    """The city's area, as a file of polygons."""
    network: Annotated[Network, Option("--network", "NAME")] = "drive"
    """Which ways of an OSM or Overture file to keep. Any other file is taken whole, and `walk` makes it two-way."""
    layer: str | None = None
    """The layer to read, for a GIS file with several line layers."""
    columns: Annotated[Names, Option("--road-column", "NAME")] = ()
    """Further columns of a GIS or GraphML file, for the model to read."""
    fields: Annotated[Pairs, Option("--road-field", "FIELD=COLUMN", of_one_city=True)] = ()
    """Which column of a GIS file gives a field, such as `oneway=DIR`. With no column, the field is not read."""
    codes: Annotated[Pairs, Option("--road-code", "FIELD.CODE=MEANING", of_one_city=True)] = ()
    """What a column's codes mean, such as `oneway.2=backward` or `highway.A1=primary`."""
    speed_unit: Literal["kph", "mph"] | None = None
    """Of a GIS file's speed limits that name none: km/h, unless set or the column's name ends in `mph`."""
    encoding: TextEncoding = None
    """That of a Shapefile or CSV file, such as `cp1250`."""
    repair: bool = True
    """Whether lines without junction ids are cut and joined where they meet."""
    snap_m: float | None = Field(default=None, ge=0, le=100)
    """Loose ends are joined to lines this near: 1 m, unless set."""
    cut_crossings: bool = False
    """Lines that cross on one level meet there, even without a shared point."""
    largest_download_gb: Annotated[float, Option(affects_result=False)] = Field(default=2, gt=0)
    """A larger download of OSM extracts is refused."""
    shard_roads: int = Field(default=16_000, ge=16)
    """About how many roads a shard holds."""

    @field_validator("bbox", mode="before")
    @classmethod
    def _four_degrees(cls, given: object) -> str | None:
        if given is None:
            return None
        try:
            west, south, east, north = sides = [float(side) for side in str(given).strip("[]() ").split(",")]
        except ValueError:
            west = south = east = north = math.nan
        if not (-90 <= south < north <= 90 and abs(west) <= 180 and abs(east) <= 180 and west != east):
            raise ValueError("Write four numbers in degrees, as west,south,east,north")
        if 0 < west - east < 180:
            raise ValueError("Its west lies east of its east. Write west,south,east,north")
        return ",".join(map(str, sides))

    @field_validator("fields")
    @classmethod
    def _known_fields(cls, given: Pairs) -> Pairs:
        for name in dict(given).keys() - set(FIELDS):
            raise ValueError(f"There is no field {name!r}. {did_you_mean(name, FIELDS)}")
        if ("from" in dict(given)) != ("to" in dict(given)):
            raise ValueError("Name the columns of both from and to")
        return given

    @field_validator("codes")
    @classmethod
    def _known_meanings(cls, given: Pairs) -> Pairs:
        for key, meaning in given:
            name, dot, _ = key.partition(".")
            if not dot or name not in FIELDS[:-3]:
                raise ValueError(f"Write a field and its code, as in oneway.FT=forward. {did_you_mean(name, FIELDS)}")
            if meaning not in _MEANINGS.get(name, (meaning,)):
                raise ValueError(f"{key} cannot mean {meaning!r}. {did_you_mean(meaning, _MEANINGS[name])}")
        return given

    def refuse_those_of_a_layer(self, label: str) -> None:
        if self.columns:
            raise GarnerError(
                f"--road-column needs a GIS or GraphML file, and {label} is from OSM or Overture. "
                "Give your values as lines with --layer NAME=FILE."
            )
        for name in ("fields", "codes", "speed_unit", "encoding", "snap_m", "cut_crossings"):
            if getattr(self, name):
                raise GarnerError(f"roads.{name} is for GIS files, and {label} is from OSM or Overture. Leave it out.")

    def refuse_unless_default(self, names: Sequence[str], reason: str) -> None:
        """For settings that the map's format leaves without effect."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise GarnerError(
                    f"roads.{name} has no effect, because {reason}. Leave it out, or take it back: --set roads.{name}="
                )

    @property
    def has_area(self) -> bool:
        return bool(self.place or self.bbox or self.boundary)

    @property
    def is_chosen(self) -> bool:
        return bool(self.source) or self.has_area


class Roads(Result, frozen=True):
    roads: Shards
    attributes: Shards
    vocabulary: list[str]
    """The names of the `attributes`."""
    columns: Shards = []
    """The user's own, as text."""
    junctions: Shards
    topology: Shards
    topology_reversed: Shards
    area: list[int]
    """The coarse H3 cells that hold roads."""
    extract: str | None = None
    """The downloaded map, below the store."""
    segments_outside_the_network: int | None = None
    """Only an Overture file has this count."""

    def __len__(self) -> int:
        return sum(file.rows for file in self.roads)


class PrepareRoads(Stage[RoadSettings, Roads]):
    name, command, settings, result = "roads", "prepare-roads", RoadSettings, Roads
    summary = "read or download a map into directed roads, sharded by H3 cell"
    headline = ("{roads:,} roads", "{length_km:,.0f} km", "{links:,} links")
    remarks = {
        "unreadable_maxspeed": "unreadable speed limits",
        "unreadable_lanes": "unreadable lane counts",
        "ways_cut_at_absent_nodes": "ways cut at absent nodes",
        "features_without_a_line": "features without a line",
        "lines_without_length": "lines without length left out",
        "repeated_lines": "repeated lines left out",
        "cuts_at_junctions": "cuts made where lines meet",
        "ends_joined": "loose ends joined",
        "pieces_joined": "fewer pieces for that",
        "segments_outside_the_network": "segments outside the network",
    }
    version = 2
    alternatives = tuple((name,) for name in _AREAS)

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.roads.work import prepare_roads

        return prepare_roads(run.executor, run.settings.of(self), run.source_ids["source"])

    def preview(self, store: str, settings: RoadSettings) -> Summary:
        from garner_ray.stages.roads.preview import preview_map

        return preview_map(store, settings)

    def city_name(self, choices: Choices) -> str | None:
        """`--place 'Lyon, France'` makes the city `lyon`."""
        place = (choices.get("roads.place") or "").partition(",")[0]
        return re.sub(r"\W+", "-", place.lower()).strip("-")[:64] or None

    def map_file(self, setup: Setup) -> str | None:
        """The user's, or the downloaded one."""
        extract = setup.result(self).extract
        return f"{setup.city.store}/{extract}" if extract else setup.settings.of(self).source

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        if choices.get("roads.source"):
            return dict.fromkeys(_AREAS)  # A new map is taken whole, unless an area comes with it.
        is_chosen = any((remembered | choices).get(name) for name in ("roads.source", *_AREAS))
        return {"roads.place": _BUILT_IN_PLACES[city.name]} if city.name in _BUILT_IN_PLACES and not is_chosen else {}

    def check(self, setup: Setup, choices: Choices) -> None:
        if not setup.settings.of(self).is_chosen:
            options = {
                f"--place {shlex.quote(setup.city.name.replace('-', ' '))}": "by its name in OpenStreetMap",
                "--bbox WEST,SOUTH,EAST,NORTH": "or --boundary FILE",
                "--roads FILE": "your own map",
            }
            raise offer(setup.city, "has no roads yet", "run", options)

    def files_for_workers(self, setup: Setup) -> list[str]:
        """The driver reads the boundary."""
        return [uri for uri in super().files_for_workers(setup) if uri == setup.settings.of(self).source]

    def exports(self) -> Exports[Roads]:
        return {"roads": lambda city, result: city.each_table(result.roads)}


ROADS = PrepareRoads()
