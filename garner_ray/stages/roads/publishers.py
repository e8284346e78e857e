"""The column names and codes that common publishers of road data use, all in lower case."""

import re

FORWARD = "forward"
BACKWARD = "backward"
BOTH = "both"

# Each field is read from the first of these columns that a file has.
COLUMNS = {
    "name": (
        "name", "fullname", "full_name", "linear_name_full", "st_name", "street", "stname", "streetname",
        "street_name", "roadname", "road_name", "name_1", "name1", "stt_naam", "strassenname",
    ),
    "highway": (
        "highway", "fclass", "class", "road_function", "feature_code_desc", "facility_type", "link_type_name", "mtfcc",
        "f_system", "frc", "roadclass", "road_class",
    ),
    "lanes": ("lanes", "nbrlanes", "num_lanes", "numlanes", "through_lanes"),
    "maxspeed": (
        "maxspeed", "maxspeed_kph", "maxspeed_mph", "speed_limit_kph", "speed_limit_mph", "maxspeed_forward",
        "fr_spd_lim",
    ),
    "junction": ("junction",),
    "access": ("access",),
    "osm_id": ("osmid", "osm_id", "osm_way_ids", "way_id", "osm_way_id"),
    "level": ("layer", "z_level", "zlevel"),
}  # fmt: skip
# For a column of speed limits along the line, the column that gives the limit against it.
BACKWARD_SPEEDS = {"maxspeed_forward": "maxspeed_backward", "fr_spd_lim": "to_spd_lim"}
# Pairs of junction id columns. In OSMnx's files `from` and `to` give the direction, and `u` and `v` are unordered.
JUNCTIONS = (
    ("from", "to"), ("u", "v"), ("source", "target"), ("from_node", "to_node"), ("from_node_id", "to_node_id"),
    ("fromnode", "tonode"), ("start_node", "end_node"), ("startnode", "endnode"), ("ref_in_id", "nref_in_id"),
    ("from_intersection_id", "to_intersection_id"), ("f_jnctid", "t_jnctid"), ("tnidf", "tnidt"),
    ("jte_id_beg", "jte_id_end"),
)  # fmt: skip
# Files that are cut at every overpass give each end of a line a level.
END_LEVELS = (("f_zlev", "t_zlev"), ("f_elev", "t_elev"), ("fromlevel", "tolevel"), ("from_level", "to_level"))

IS_ONE_WAY = re.compile(r"(is_?)?(one_?way|einbahn\w*|sens_?unique)(?!.*(bi|cyc|bus|psv|foot|mo[pf]|cond)).*")
IS_DIRECTION = re.compile(
    r"(dir|sens|flow|direction(ality)?)(_?(code|cd|desc))?|.*(dir\w*trav|trav\w*dir|traf\w*(dir|flow)|flow_?dir).*"
    r"|dir\w*(flow|traf).*|sens_de_c.*|rijricht.*|fahrtricht.*"
)
FLAGS = {name: re.compile(rf"(is_?)?{name}(_?(flag|yn|ind))?") for name in ("bridge", "tunnel", "roundabout")}
SUGGESTED_COLUMNS = {
    "highway": re.compile(r".*(class|func|hierarch|categor|r(oa)?d_?type).*"),
    "maxspeed": re.compile(r".*(speed|spd|mph|kph|kmh).*"),
}


def _codes(**meanings: str) -> dict[str, str]:
    """Return each code's meaning, from keywords that list a meaning's codes as `a|b|c`."""
    return {code: meaning for meaning, codes in meanings.items() for code in codes.split("|")}


_YES = "yes|y|true|t|1|ja|oui"
_NO = "no|n|false|f|0|none|nein|non"
YES_OR_NO = _codes(yes=_YES, no=_NO)
_IN_WORDS = _codes(
    forward="ft|from-to|forward|with|positive|in direction|indirection|same direction|sens direct|follow-digitization",
    backward="tf|to-from|backward|against|negative|reverse|reversed|in opposite direction|inoppositedirection"
    "|opposite direction|sens inverse|against-digitization",
    both="b|tw|both|two-way|two way|twoway|bidirectional|both directions|bothdirections|double sens|not one-way"
    "|unknown",
)
_SIGNED = _codes(forward="1", backward="-1", both="0")
# A column's values must all come from one code system, since a letter means different things in different systems.
DIRECTIONS = (_IN_WORDS | _codes(both="no"), _SIGNED)
ONE_WAYS = (
    _codes(forward=f"{_YES}|one-way|one way", backward="-1|reverse|reversed")
    | _codes(both=f"{_NO}|unknown|reversible|alternating|two-way|two way"),
    *DIRECTIONS,
)
# Geofabrik's and HERE's codes. In a column without any `b`, `t` and `f` mean true and false instead.
FROM_TO_BOTH = _codes(forward="f", backward="t", both="b")
DIRECTIONS_BY_COLUMN = {
    "dir_travel": FROM_TO_BOTH,
    "trafdir": _codes(forward="w|ft", backward="a|tf", both="t|tw|p|nv"),
    "rijrichting": _codes(forward="h", backward="t", both="b|o"),
    "rijrichtng": _codes(forward="h", backward="t", both="b|o"),
}
# In a column called `dir` or `direction`, these are a part of the street's name.
COMPASS = {"n", "s", "e", "w", "ne", "nw", "se", "sw", "north", "south", "east", "west"}

CLASSES = _codes(
    motorway="freeway|expressway|interstate|expressway / highway",
    motorway_link="ramp|expressway ramp",
    primary="a road|major arterial|principal arterial|arterial",
    primary_link="major arterial ramp",
    secondary="b road|minor arterial",
    tertiary="minor road|collector|major collector|minor collector",
    residential="local|local road|local street|local / street",
    service="local access road|restricted local access road|secondary access road|laneway|alley|alleyway / lane",
    footway="walkway",
    path="trail",
)
CLASSES_BY_COLUMN = {
    "mtfcc": _codes(
        motorway="s1100", primary="s1200", residential="s1400", track="s1500", motorway_link="s1630",
        service="s1640|s1730|s1740|s1780", footway="s1710", steps="s1720", cycleway="s1820",
    ),
    "f_system": _codes(motorway="1", trunk="2", primary="3", secondary="4", tertiary="5|6", residential="7"),
    "frc": _codes(motorway="0", trunk="1", primary="2", secondary="3", tertiary="4|5", residential="6|7", service="8"),
    # These are HERE's codes. Other publishers number a column of this name differently.
    "func_class": _codes(motorway="1", trunk="2", primary="3", secondary="4", residential="5"),
}  # fmt: skip
