"""Decides which column of a GIS file gives which field of a road, and what its codes mean."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.stages.roads import HIGHWAY_CLASSES, RoadSettings, publishers
from garner_ray.stages.roads.publishers import BACKWARD, BOTH, FORWARD

_LONGEST_LIST_TEXT = 10_000
# These columns mark a file that `garner export`, or the importer of the authors' release, wrote.
_EXPORT_COLUMNS = {"road_id", "u", "v", "length_m"}
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_SHOWN_CODES = 8
_OSM_TAGS = ("oneway", "lanes", "maxspeed", "bridge", "tunnel", "junction", "access", "layer")


def _as_text(value: object) -> str | None:
    if isinstance(value, str) and value.startswith(("['", '["', '[ "', "[True", "[False")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(value.replace("\xa0", " ")) if len(value) < _LONGEST_LIST_TEXT else value
    if isinstance(value, list | tuple | np.ndarray):
        return ";".join(sorted(set(filter(None, map(_as_text, value))))) or None
    if value is None or pd.isna(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip() or None


def texts(column: pd.Series) -> Array:
    """Return a column as strings, with None for missing values and a list's items joined by `;`."""
    if column.dtype == object:  # It may hold lists, which cannot be hashed.
        return np.array([_as_text(value) for value in column.tolist()], dtype=object)
    numbers, values = pd.factorize(column)
    distinct: Array = np.array([*map(_as_text, values.tolist()), None], dtype=object)
    return distinct[np.asarray(numbers, dtype=np.intp)]


def _normalise_code(text: str | None) -> str:
    code = re.sub(r"(?<=[0-9])\.0+$", "", (text or "").strip().lower())
    return "" if code in ("nan", "null", "<null>", "<na>") else code


def _first_few(codes: list[str]) -> str:
    """Join the first few codes for a message, with an ellipsis if there are more."""
    shown = ", ".join(codes[:_SHOWN_CODES])
    return f"{shown}, …" if len(codes) > _SHOWN_CODES else shown


def normalise_name(column: object) -> str:
    """Return a column's name in lower case, without spaces around it."""
    return str(column).strip().lower()


def with_normalised_names(features: pd.DataFrame) -> pd.DataFrame:
    """Return a layer's attributes under lower-case names, with any packed OSM tags as columns."""
    frame = pd.DataFrame(features).rename(columns=normalise_name)
    frame = frame.loc[:, ~frame.columns.duplicated()]
    if "other_tags" in frame:  # GDAL's conversion of an OSM file packs most tags into one column.
        packed = frame["other_tags"].astype("string")
        tags = {tag: packed.str.extract(f'(?:^|,)"{tag}"=>"([^"]*)"')[0] for tag in _OSM_TAGS if tag not in frame}
        frame = frame.assign(**tags)
    return frame


@dataclass
class FieldMapping:
    """The column that gives each field of a road, and the meanings of that column's codes."""

    columns: dict[str, str] = field(default_factory=dict)
    codes: dict[str, dict[str, str]] = field(default_factory=dict)
    junctions_are_numbers: bool = False
    is_export: bool = False
    is_gmns: bool = False
    hints: list[str] = field(default_factory=list)

    def values(self, frame: pd.DataFrame, name: str) -> Array:
        """Return the field `name` of each row as text, with codes replaced by their meanings."""
        if name not in self.columns:
            return np.full(len(frame), None, dtype=object)
        found = texts(frame[self.columns[name]])
        codes = self.codes.get(name)
        if not codes:
            return found
        meanings = {text: codes.get(_normalise_code(text), text) for text in set(found)}
        return np.array([meanings[text] for text in found], dtype=object)

    def describe(self, headers: Iterable[object]) -> list[str]:
        """Return the log's lines on which column gave each field. `headers` are the file's own spellings."""
        spelt = {normalise_name(header): str(header) for header in headers}
        lines = []
        for name, column in self.columns.items():
            codes = [f"{code}: {meaning}" for code, meaning in self.codes.get(name, {}).items() if code]
            shown = f" ({_first_few(codes)})" if codes else ""
            lines.append(f"{name} from {spelt.get(column, column)}{shown}")
        return [f"Took {'; '.join(lines)}" if lines else "Took no column", *self.hints]


def _id_kind(text: str | None) -> str:
    if not text:
        return "absent"
    return "number" if _NUMBER.fullmatch(text) else "text"


def _id_kinds(column: pd.Series) -> set[str]:
    """Return which kinds of junction id a column holds, of `number`, `text` and `absent`."""
    if pd.api.types.is_integer_dtype(column) and not column.hasnans and (column.abs() < 10**18).all():
        return {"number"}
    return set(map(_id_kind, texts(column)))


def _has_from_to_codes(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column) and {"ft", "tf"} <= set(map(_normalise_code, texts(column[:5000])))


class FieldDetector:
    """Infers a `FieldMapping` from a file's column names and values. The file's rows can be added in chunks."""

    def __init__(self, frame: pd.DataFrame, settings: RoadSettings, label: str) -> None:
        self._label = label
        self._names = [name for name in frame if frame[name].dtype.name != "geometry"]
        self._chosen = {name: normalise_name(column) for name, column in settings.fields}
        for name, column in self._chosen.items():
            if column and column not in self._names:
                raise GarnerError(f"{label} has no column {column!r} for {name}. {did_you_mean(column, self._names)}")
        self._user_codes: dict[str, dict[str, str]] = defaultdict(dict)
        for key, meaning in settings.codes:
            name, _, code = key.partition(".")
            self._user_codes[name][_normalise_code(code)] = meaning
        self._is_gmns = {"link_id", "from_node_id", "to_node_id"} <= set(self._names)
        self._candidates = self._candidate_columns(frame)
        pairs = [(self._chosen["from"], self._chosen["to"])] if "from" in self._chosen else publishers.JUNCTIONS
        self._pairs = [pair for pair in pairs if set(pair) <= set(self._names)]
        self._coded = {column for name in ("oneway", "highway", *publishers.FLAGS) for column in self._candidates[name]}
        self._may_be_export = set(self._names) >= _EXPORT_COLUMNS
        self._values: dict[str, set[str]] = defaultdict(set)
        self._kinds: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._road_ids: list[Array] = []
        self._has_split_row = False

    def _candidate_columns(self, frame: pd.DataFrame) -> dict[str, list[str]]:
        """Return, for each field, the file's columns that may give it, likeliest first."""
        directions = ["directed"] if self._is_gmns else ["oneway", *publishers.DIRECTIONS_BY_COLUMN]
        directions += filter(publishers.IS_ONE_WAY.fullmatch, self._names)
        directions += filter(publishers.IS_DIRECTION.fullmatch, self._names)
        if not set(directions) & set(self._names):
            directions += [name for name in self._names if _has_from_to_codes(frame[name])]
        known = {name: list(columns) for name, columns in publishers.COLUMNS.items()} | {"oneway": directions}
        known |= {name: sorted(filter(flag.fullmatch, self._names), key=len) for name, flag in publishers.FLAGS.items()}
        if "dir_travel" in self._names:  # Together, these two columns mark a file from HERE.
            known["highway"].append("func_class")
        known |= {name: [column] for name, column in self._chosen.items() if name not in ("from", "to")}
        return {name: [one for one in columns if one in self._names] for name, columns in known.items()}

    @property
    def columns_to_scan(self) -> set[str]:
        """The columns whose interpretation may depend on rows that have not been added yet."""
        columns = {*self._candidates["oneway"], *(name for pair in self._pairs for name in pair)}
        return columns | ({"road_id"} if self._may_be_export else set())

    def add(self, frame: pd.DataFrame, rows: Array) -> None:
        """Record the codes and ids in `frame`, which has a row for each line. `rows` gives each line's feature."""
        for column in self._coded & set(frame):
            self._values[column] |= set(map(_normalise_code, set(texts(frame[column]))))
        # A multi-part feature's junction ids do not say where its parts meet.
        self._has_split_row |= bool((np.diff(rows) == 0).any())
        for pair in self._pairs:
            self._kinds[pair].update(*(_id_kinds(frame[name]) for name in pair))
        if self._may_be_export:
            self._road_ids.append(pd.util.hash_pandas_object(frame["road_id"], index=False).to_numpy())

    def forget_road_ids(self) -> None:
        """Forget the road ids seen so far, so that a scan of the whole file does not take them for duplicates."""
        self._road_ids = []

    def _meanings(self, name: str, column: str, systems: Iterable[dict[str, str]]) -> dict[str, str] | None:
        """Map a column's values to meanings by the first code system that knows them all. `no;yes` is two values."""
        values = sorted(self._values[column])
        own = self._user_codes[name]
        for system in systems:
            known = system | own
            found = {value: {known.get(part) for part in value.split(";")} for value in values if value or "" in own}
            if not any(None in meanings for meanings in found.values()):
                mixed = BOTH if name == "oneway" else "yes"
                return {value: str(min(of, key=str)) if len(of) == 1 else mixed for value, of in found.items()}
        return None

    def _unknown_codes_error(self, name: str, column: str, meanings: str) -> GarnerError:
        values = sorted(self._values[column] - {""})
        shown = _first_few([repr(value[:30]) for value in values])
        first_meaning = re.split("[, ]", meanings)[0]
        example = f"{name}.{values[0][:30]}={first_meaning}"
        return GarnerError(
            f"The column {column!r} of {self._label} looks like {'a direction' if name == 'oneway' else 'a flag'}, and "
            f"its values are not understood: {shown}. Say whether each means {meanings}, as in --road-field "
            f"{name}={column} --road-code {example}, or under [roads.codes.{name}] in a config file. "
            f"If it means something else, add --road-field {name}="
        )

    def _direction_systems(self, column: str) -> list[dict[str, str]]:
        """Return the code systems that a column of directions may be written in, likeliest first."""
        if column in publishers.DIRECTIONS_BY_COLUMN:
            return [publishers.DIRECTIONS_BY_COLUMN[column], *publishers.DIRECTIONS]
        is_yes_or_no = publishers.IS_ONE_WAY.fullmatch(column) or column == "directed" or "oneway" in self._chosen
        systems = publishers.ONE_WAYS if is_yes_or_no else publishers.DIRECTIONS
        if "b" in self._values[column] or "fclass" in self._names:
            return [publishers.FROM_TO_BOTH, *systems]
        return list(systems)

    def _map_direction(self, mapping: FieldMapping) -> None:
        def is_about_travel(column: str) -> bool:
            values = self._values[column] - {""}
            is_compass = column in ("dir", "direction") and values <= publishers.COMPASS
            return "oneway" in self._chosen or (bool(values) and not is_compass)

        columns = list(filter(is_about_travel, self._candidates["oneway"]))
        # Fall back only to a column whose name extends the first one's: it may spell out the same codes in words.
        for column in [one for one in columns if one.startswith(columns[0])]:
            codes = self._meanings("oneway", column, self._direction_systems(column))
            if codes is not None:
                mapping.columns["oneway"] = column
                mapping.codes["oneway"] = codes
                return
        if columns:
            raise self._unknown_codes_error("oneway", columns[0], f"{FORWARD}, {BACKWARD} or {BOTH}")

    def _map_flag(self, mapping: FieldMapping, name: str, column: str) -> None:
        system = publishers.YES_OR_NO
        if {"highway", "osmid", "osm_id"} & set(self._names):  # In OSM, a kind such as `viaduct` means yes.
            words = (part for value in self._values[column] for part in value.split(";"))
            system = dict.fromkeys((word for word in words if re.fullmatch(r"[a-z_]{3,}", word)), "yes") | system
        codes = self._meanings(name, column, [system])
        if codes is None:
            raise self._unknown_codes_error(name, column, "yes or no")
        mapping.codes[name] = codes

    def _map_classes(self, mapping: FieldMapping, column: str) -> None:
        known = publishers.CLASSES | publishers.CLASSES_BY_COLUMN.get(column, {}) | self._user_codes["highway"]
        values = sorted(self._values[column] - {""})
        mapping.codes["highway"] = {value: known[value] for value in values if value in known}
        if values and not any(value in known or value in HIGHWAY_CLASSES for value in values):
            mapping.hints.append(
                f"No value of {column} is a known class, so the model sees one class. "
                f"Give their meanings, as in --road-code highway.{values[0][:30]}=primary"
            )

    def mapping(self) -> FieldMapping:
        """Return the mapping that the rows added so far imply. Raise an error for codes of unknown meaning."""
        user_codes = {name: codes for name, codes in self._user_codes.items() if codes}
        mapping = FieldMapping(is_gmns=self._is_gmns, codes=dict(user_codes))
        mapping.columns = {name: found[0] for name, found in self._candidates.items() if found and name != "oneway"}
        self._map_direction(mapping)
        for name in publishers.FLAGS.keys() & mapping.columns.keys():
            self._map_flag(mapping, name, mapping.columns[name])
        if "highway" in mapping.columns:
            self._map_classes(mapping, mapping.columns["highway"])
        unused = [name for name in user_codes if name not in mapping.columns]
        if unused:
            raise GarnerError(f"No column of {self._label} gives {unused[0]}. Name it: --road-field {unused[0]}=COLUMN")
        for name, looks in publishers.SUGGESTED_COLUMNS.items():
            alike = [one for one in filter(looks.fullmatch, self._names) if one not in mapping.columns.values()]
            if alike and name not in mapping.columns and name not in self._chosen:
                mapping.hints.append(f"Not taken: {', '.join(alike[:5])}. To use one: --road-field {name}={alike[0]}")
        whole = [pair for pair in self._pairs if "absent" not in self._kinds[pair] and not self._has_split_row]
        if whole:
            mapping.columns["from"], mapping.columns["to"] = whole[0]
            mapping.junctions_are_numbers = "text" not in self._kinds[whole[0]]
        elif self._chosen.get("from"):
            problem = f"Some lines of {self._label} lack a junction id, or are in parts."
            raise GarnerError(f"{problem} Leave from and to out.")
        mapping.is_export = bool(self._road_ids) and pd.Index(np.concatenate(self._road_ids)).is_unique
        return mapping
