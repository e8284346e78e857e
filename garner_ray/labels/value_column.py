"""Chooses the column of a label table that holds its values, or finds that its rows are events and have none."""

import re
from collections.abc import Collection

from garner_ray.errors import GarnerError
from garner_ray.labels.directions import DIRECTION_COLUMN
from garner_ray.labels.road_keys import KEYS, position_key
from garner_ray.labels.street_names import STREET_COLUMN
from garner_ray.readers import columns

EVENTS = "(one for each event)"
"""Stands for the value column of a table of events. Among a reader's `spellings` it allows such a table, and alone it
asks for one. No real column has this name, since plain names have no brackets."""

_EVENT = "crash|accident|collision|incident|crime|offen[cs]e|complaint|casualty|occurrence|event|report|case|unfall"
_ONLY_OF_EVENTS = re.compile(
    rf".*severity.*|offen[cs]e|({_EVENT})(id|no|num|number|index|ref|reference|key|date|time|datetime|year|type|code"
    r"|category|desc|description)|.*(injured|killed)"
)
_TIME = re.compile(
    r"date.*|.*date(time)?|.*timestamp|time|year|month|day|weekday|dayofweek|hour|(created|occurred|reported)(at|on)"
    r"|datum|fecha"
)
_ID_OR_NOTE = re.compile(
    r"(?!.*(hum|gr|ac|cov|pa|val|sol|liqu)id$).*id|index|unnamed0|(unique|record)(key|no|number)"
    r"|description|notes?|comments?|geometry|geom|thegeom|wkt"
)
_AMOUNT = re.compile(rf"n|count|counts|total|value|label|(n|num|numberof|total)?({_EVENT})(e?s|count)")


def _describes_a_row(name: str) -> bool:
    kinds = _ONLY_OF_EVENTS, _TIME, _ID_OR_NOTE, DIRECTION_COLUMN, STREET_COLUMN
    return any(kind.fullmatch(name) for kind in kinds)


def value_column(names: list[str], spellings: Collection[str], label: str) -> str:
    """Return the column of values, or `EVENTS`. The first rule that applies decides.

    1. Points are events if they have no column but ids, times, streets and directions. So are points with a column
       that only events have, such as `severity` or `crash_date`, and no amount, such as `count`.
    2. The values are in the column with one of the `spellings`.
    3. They are in the only column that is no key, or else the only one that is no id, time, street or direction.
       Points with a time could as well be events with one attribute, so there it must be named as an amount.
    """
    others = [name for name in names if name not in KEYS]
    candidates = [name for name in others if not _describes_a_row(name)]
    amount = next(filter(_AMOUNT.fullmatch, others), None)
    may_be_events = EVENTS in spellings and position_key(names)
    if set(spellings) == {EVENTS}:
        if amount:
            raise GarnerError(
                f"--kind counts takes each row of {label} for one event, but it has the column {amount}. If a row "
                f"stands for that many events, add --column {amount}. For measurements such as traffic counts, "
                "use --kind numbers."
            )
        return EVENTS
    if may_be_events and (not candidates or (any(map(_ONLY_OF_EVENTS.fullmatch, others)) and not amount)):
        return EVENTS
    if may_be_events and not amount and any(map(_TIME.fullmatch, others)):
        candidates = []
    only = next((some[0] for some in (others, candidates) if len(some) == 1), None)
    found = columns.find(names, spellings) or only
    if found:
        return found
    hint = " If each row is an event, such as a crash, add --kind counts." if may_be_events else ""
    raise GarnerError(
        f"{label} needs a column of values named {next(iter(spellings))!r}, and has {', '.join(others) or 'none'}. "
        f"Rename the right one, or name it: to `predict` with --column, and "
        f"to `evaluate` as --labels COLUMN=FILE.{hint}"
    )
