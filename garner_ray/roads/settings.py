import math
from typing import Literal

from pydantic import Field, field_validator

from garner_ray.section import Section

Network = Literal["drive", "walk", "bike", "all"]
BUILT_IN_PLACES = {"nyc": "New York City, New York, United States", "singapore": "Singapore"}


class RoadSettings(Section):
    source: str | None = None
    """The map file (`--roads`). Without one, the area's OSM extract is downloaded."""
    place: str | None = None
    """The city's area, by its name in OpenStreetMap (`--place`)."""
    bbox: str | None = None
    """The city's area, as `west,south,east,north` (`--bbox`)."""
    boundary: str | None = None
    """The city's area, as a file of polygons (`--boundary`)."""
    network: Network = "drive"
    """Which ways of an OSM or Overture file to keep (`--network`). Any other file is taken as it is."""
    layer: str | None = None
    """The layer to read, for a GIS file with several line layers."""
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

    @property
    def is_chosen(self) -> bool:
        return bool(self.source or self.place or self.bbox or self.boundary)
