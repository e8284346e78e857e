"""Joins the same table of several cities into one, with a `city` column. One shard at a time is in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from garner_ray.arrays import vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.stages.roads import OWN_SUFFIX
from garner_ray.store.city import CityStore

_CITY = "city"


def _key(column: str) -> str:
    """Return what a column is matched by. GeoPackage takes names that differ only in case for one."""
    return _CITY + OWN_SUFFIX if column.casefold() == _CITY else column.casefold()


def _common_type(types: Sequence[pa.DataType]) -> pa.DataType:
    """Return a type that holds the values of all. Where one city has numbers and another words, that is text."""
    try:
        schemas = [pa.schema({"column": one}) for one in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.string()


def _common_schema(cities: Sequence[CityStore], shards_of: Callable[[CityStore], Iterator[pa.Table]]) -> pa.Schema:
    names: dict[str, str] = {}
    types = defaultdict(set)
    city_by_width = {}
    for city in cities:
        first = next(shards_of(city), pa.table({}))
        for field in first.schema:
            key = _key(field.name)
            names.setdefault(key, key if field.name.casefold() == _CITY else field.name)
            types[key].add(field.type)
        if "embedding" in first.column_names and len(first):
            city_by_width[vector_matrix(first["embedding"][:1]).shape[1]] = city.name
    if len(city_by_width) > 1:
        widths = " and ".join(f"{name} has {width}" for width, name in city_by_width.items())
        raise GarnerError(f"One table needs vectors of one width, and {widths} values. Choose cities with --city.")
    return pa.schema({name: _common_type(list(types[key])) for key, name in names.items()})


def joined_shards(
    cities: Sequence[CityStore], shards_of: Callable[[CityStore], Iterator[pa.Table]]
) -> Iterator[pa.Table]:
    """Yield every city's shards with the same columns. A column that a city lacks is null there."""
    schema = _common_schema(cities, shards_of)
    for city in cities:
        for shard in shards_of(city):
            own = {_key(name): column for name, column in zip(shard.column_names, shard.columns, strict=True)}
            columns = {_CITY: pa.repeat(city.name, len(shard))}
            for field in schema:
                column = own.get(_key(field.name), pa.nulls(len(shard)))
                # Large integers lose digits beside another city's decimals, as they would in any table.
                columns[field.name] = column.cast(field.type, safe=False)
            yield pa.table(columns)
