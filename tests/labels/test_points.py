"""A point labels the road that its row names, by direction and by street."""

import logging

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely
from pyproj import Geod

from garner_ray.errors import GarnerError
from garner_ray.geo.lines import plane_at
from garner_ray.labels.directions import read_directions
from garner_ray.labels.reading import labels_of_frame
from garner_ray.labels.street_names import parse_name, similarity
from garner_ray.labels.value_column import EVENTS, value_column

# In metres. Charles Street runs north through a crossroads, and the Parkway is divided.
STREETS = {
    "charles_n": ("North Charles Street", (0, 0), (0, 200)), "charles_s": ("North Charles Street", (0, 200), (0, 0)),
    "fifth_e": ("5th Avenue", (0, 0), (200, 0)), "fifth_w": ("5th Avenue", (200, 0), (0, 0)),
    "parkway_e": ("Elm Parkway", (0, 500), (200, 500)), "parkway_w": ("Elm Parkway", (200, 540), (0, 540)),
    "nameless": (None, (0, 900), (200, 900)),
}  # fmt: skip


class Town:
    def __init__(self, lon=10.0, lat=50.0, turn=0):
        self.plane, self.turn = plane_at(lon=lon, lat=lat), np.exp(-1j * np.radians(turn))
        lines = [shapely.LineString([self.at(*start), self.at(*end)]) for _, start, end in STREETS.values()]
        columns = {"road_id": list(STREETS), "name": [name for name, *_ in STREETS.values()]}
        self.roads = pa.table(columns | {"osm_way_ids": [[1], [1], [2], [2], [3], [4], [5]]})
        self.roads = self.roads.append_column("geometry", pa.array(shapely.to_wkb(lines)))

    def at(self, x, y):
        turned = complex(x, y) * self.turn
        return self.plane(turned.real, turned.imag, inverse=True)

    def read(self, frame, spellings=("count",)):
        return labels_of_frame(frame, self.roads, spellings)

    def roads_of(self, labels):
        return {self.roads["road_id"][row].as_py() for row in labels.values.index}

    def labelled(self, x, y, **cells):
        """The roads that a count at this place labels, beside one on the nameless road that always finds it."""
        (lon, lat), other = self.at(x, y), dict(zip(("lon", "lat"), self.at(100, 900), strict=True))
        rows = [{"lon": lon, "lat": lat, "count": 1} | cells, other | {"count": 2}]
        return self.roads_of(self.read(pd.DataFrame(rows))) - {"nameless"}


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("cntdir", ["east", "WEST", "N", "s", "NE", "South-West", "NNW"], [90, 270, 0, 180, 45, 225, 337.5]),
        ("dir", ["NB", "s/b", "E.B.", "Westbound", "north bound", "NEB"], [0, 180, 90, 270, 0, 45]),
        ("direction", ["both", "2-way", "Two Way", "NB/SB", "E-W", "C", "n/a", None, "E & W"], [np.nan] * 9),
        ("direction", ["N-S", "S-N", "west to east", "towards north"], [180, 0, 90, 0]),
        ("directionoftravel", ["0", "90°", "271,5", "-1"], [0, 90, 271.5, np.nan]),
        ("heading", ["0", "5"], [0, 5]),
        ("richtung", ["Süd", "O", "Osten", "Nordost", "NO"], [180, 90, 90, 45, 45]),
        ("sens", ["Nord", "O", "Ouest", "Sud-Est", "SO", "vers le nord"], [0, 270, 270, 135, 225, 0]),
        ("sentido", ["Norte", "Sur", "Este", "Oeste", "Noreste", "Suroeste"], [0, 180, 90, 270, 45, 225]),
        ("leg", ["NB", "SB"], [0, 180]),
        ("street", ["Main St NB", "Main St (southbound)", "N Main St"], [0, 180, np.nan]),
        ("winddirection", ["N", "270"], [np.nan] * 2),
        ("streetdirection", ["N", "W"], [np.nan] * 2),
    ],
)
def test_directions_as_people_write_them(column, cells, expected):
    found = read_directions(pa.table({column: pa.array(cells, pa.string())}))
    np.testing.assert_array_equal(found.bearings, expected)
    assert found.unreadable.empty


@pytest.mark.parametrize("cell", ["inbound", "1", 2, "O"])
def test_a_direction_that_is_no_compass_direction_is_refused(cell):
    with pytest.raises(GarnerError, match=f"'{cell}' in the column direction is not a compass direction"):
        Town().labelled(0, 100, direction=cell)


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [
        ("N CHARLES ST", "North Charles Street", "South Charles Street"),
        ("1200 BLK N. Charles St.", "North Charles Street", "Charles Place"),
        ("Charles St north of Elm Ave", "North Charles Street", "Elm Avenue"),
        ("Charles St & Elm Ave", "North Charles Street", "Elm Avenue"),
        ("Reistertown Rd", "Reisterstown Road", "Registers Road"),
        ("5 AVENUE", "Fifth Avenue", "5th Street"),
        ("W 112 ST", "West 112th Street", "West 113th Street"),
        ("St Paul St", "Saint Paul Street", "Saint Paul Place"),
        ("E NORTH AVE", "East North Avenue", "North East Avenue"),
        ("AVE C", "Avenue C", "Avenue D"),
        ("MLK Blvd", "Martin Luther King Jr. Boulevard", "King Street"),
        ("OConnell St Upr", "O'Connell Street Upper", "O'Connell Street Lower"),
        ("Muellerstr.", "Müllerstraße", "Müllerweg"),
        ("BD ST-MICHEL", "Boulevard Saint-Michel", "Place Saint-Michel"),
        ("ул. Ленина", "улица Ленина", "улица Мира"),
        ("中山路", "中山路", "中华路"),
    ],
)
def test_a_name_fits_its_street_best(written, right, wrong):
    fit, misfit = (similarity(parse_name(written), parse_name(name)) for name in (right, wrong))
    assert fit > misfit >= 0


@pytest.mark.parametrize("town", [Town(), Town(turn=29), Town(179.9995, -17), Town(19, 70)])
@pytest.mark.parametrize(
    ("x", "y", "cells", "expected"),
    [
        (6, 9, {}, {"charles_n", "charles_s"}),
        (6, 9, {"CNTDIR": "south"}, {"charles_s"}),
        (6, 9, {"CNTDIR": "EB"}, {"fifth_e"}),
        (6, 9, {"CNTDIR": "both"}, {"charles_n", "charles_s"}),
        (6, 9, {"Street": "5 AVE", "cross_street": "N Charles St"}, {"fifth_e", "fifth_w"}),
        (6, 60, {"Street": "Fifth Ave", "dir": "W"}, {"fifth_w"}),
        (6, 150, {"Street": "Fifth Ave"}, set()),
        (6, 150, {"Street": "MD 139"}, {"charles_n", "charles_s"}),
        (100, 500, {"dir": "WB"}, {"parkway_w"}),
        (6, 9, {"road_id": 50880, "id": 3, "segment_id": 4}, {"charles_n", "charles_s"}),
        (6, 9, {"road_id": "1.2E+17", "osm_id": 99}, {"charles_n", "charles_s"}),
    ],
)
def test_a_point_labels_the_road_that_it_names(town, x, y, cells, expected):
    assert town.labelled(x, y, **cells) == expected


def test_a_count_across_its_road_labels_nothing_and_the_log_counts_it(caplog):
    with caplog.at_level(logging.INFO, "garner_ray"):
        assert Town().labelled(0, 100, direction="east", road_id=7) == set()
    assert "No roadid in" in caplog.text
    assert "1 by position alone; 1 found none" in caplog.text


def test_a_bearing_picks_the_direction_that_the_geodesic_has():
    for turn in np.random.default_rng(0).uniform(0, 360, 8):
        town = Town(turn=turn)
        bearing = Geod(ellps="WGS84").inv(*town.at(0, 200), *town.at(0, 0))[0] % 360
        assert town.labelled(3, 3, heading=bearing) == {"charles_s"}


def test_ways_and_lines_take_a_direction_and_lines_may_have_their_own_ids():
    town = Town()
    assert town.roads_of(town.read(pd.DataFrame([{"way_id": 1, "dir": "SB", "count": 1}]))) == {"charles_s"}
    line = shapely.LineString([town.at(2, 0), town.at(2, 200)])
    frame = gpd.GeoDataFrame({"road_id": [77], "dir": "NB", "count": 1}, geometry=[line], crs=4326)
    assert town.roads_of(town.read(frame)) == {"charles_n"}
    assert town.roads_of(town.read(frame.assign(road_id="fifth_e"))) == {"fifth_e"}


def test_each_event_adds_up_to_one():
    town = Town()
    places = [town.at(0, 100), town.at(0, 100), town.at(0, 0), town.at(100, 900), town.at(100, 700)]
    frame = pd.DataFrame(places, columns=["lon", "lat"]).assign(direction=["U", "NB", None, "WB", None])
    found = town.read(frame, [EVENTS])
    counts = pd.Series(found.shares).groupby(np.array(list(STREETS))[found.values.index]).sum()
    assert counts.to_dict() == {"charles_n": 1.75, "charles_s": 0.75, "fifth_e": 0.25, "fifth_w": 0.25, "nameless": 1}
    assert found.unmatched == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("", EVENTS),
        ("objectid date time severity", EVENTS),
        ("crashdate speed injured weather", EVENTS),
        ("incidentnumber category", EVENTS),
        ("value", "value"),
        ("humid", "humid"),
        ("yearbuilt", "yearbuilt"),
        ("siteid traveltime", "traveltime"),
        ("date count", "count"),
        ("date injured", EVENTS),
        ("street cntdir count", "count"),
        ("severity crashes", "crashes"),
        ("id speed note", "speed"),
    ],
)
def test_events_are_told_from_values(names, expected):
    assert value_column(["lon", "lat", *names.split()], ["speed", "category", EVENTS], "f") == expected


@pytest.mark.parametrize(
    ("names", "spellings", "message"),
    [
        ("lon lat a b", ["speed", EVENTS], "add --kind counts"),
        ("lon lat date type", ["speed", EVENTS], "add --kind counts"),
        ("lon lat count", [EVENTS], "add --column count"),
        ("lon lat", ["speed"], "needs a column of values"),
        ("roadid", ["speed", EVENTS], "needs a column of values"),
    ],
)
def test_a_table_that_could_be_either_is_refused(names, spellings, message):
    with pytest.raises(GarnerError, match=message):
        value_column(names.split(), spellings, "f")
