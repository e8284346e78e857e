"""`export`, `search` and `report`, and how any command opens a finished city. None of them starts Ray."""

from argparse import Namespace
from typing import TYPE_CHECKING, Literal

from garner_ray.api.finished import export_cities, export_table, import_recipe_for_export
from garner_ray.cli.arguments import (
    choices_of,
    destination,
    flag_of,
    given_options,
    store_of,
    stored_cities,
    stored_city,
)
from garner_ray.cli.tables import records, records_table
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary
from garner_ray.store.city import CityStore

if TYPE_CHECKING:
    from garner_ray.api.city import City
    from garner_ray.api.outputs import TableOrMapFile

_MAP_OPTIONS = ("colour_by", "credits", "own_photos", "photos_mb", "base_map")
_SEARCH_COLUMN_FORMATS = {
    "query": "{}", "city": "{}", "road_id": "{}", "score": "{:.3f}", "confidence": "{:.2f}", "distance_m": "{:,.0f}",
    "compared_by": "{}", "name": "{}", "highway": "{}", "lon": "{:.5f}", "lat": "{:.5f}", "image_id": "{}",
    "agree": "{}", "differ": "{}",
}  # fmt: skip


def finished_city(arguments: Namespace) -> tuple[str, "City"]:
    """Open the city and the run that the arguments name, and return the city's name with it."""
    from garner_ray.api.city import open_stored

    stored = stored_city(arguments)
    return stored.name, open_stored(stored, choices_of(arguments), run=arguments.run)


def other_cities(arguments: Namespace, names: list[str]) -> "Literal['all'] | list[City]":
    """Open the named cities of the store, unless `--all-cities` is given."""
    from garner_ray.api.city import open_city

    return "all" if arguments.all_cities else [open_city(name, store_of(arguments)) for name in dict.fromkeys(names)]


def table_or_map_file(arguments: Namespace, city: "City") -> "TableOrMapFile | None":
    """Return the checked file that `--out` names, if any. The options of a map are refused unless it is one."""
    from garner_ray.api.outputs import TableOrMapFile, is_map

    options = given_options(arguments, *_MAP_OPTIONS)
    file = TableOrMapFile(city, destination(arguments), options) if arguments.out else None
    if options and not (file and is_map(arguments.out)):
        raise GarnerError(f"{flag_of(next(iter(options)))} is for a map. Leave it out, or give --out FILE.html.")
    return file


def _export_cities(arguments: Namespace, cities: list[CityStore]) -> Summary:
    if arguments.recipe:
        raise GarnerError("--recipe is for the module of one city. Name that with --city.")
    written = export_cities(
        cities,
        arguments.table,
        destination(arguments),
        choices=choices_of(arguments),
        resolution=arguments.resolution,
        run=arguments.run,
        skips_unfinished=not arguments.cities,
    )
    data = {"cities": written.cities, "table": arguments.table, "rows": written.rows, "out": written.out}
    text = f"Wrote {written.rows:,} rows of {len(written.cities):,} cities to {written.out}"
    return Summary(data | {"out_of_date": written.out_of_date}, text)


def export(arguments: Namespace) -> Summary:
    """Write a table, the graph or the model as one file."""
    cities = stored_cities(arguments)
    if len(cities) > 1:
        return _export_cities(arguments, cities)
    city = stored_city(arguments)
    if arguments.recipe:
        import_recipe_for_export(city, arguments.table, arguments.recipe, arguments.run)
    written = export_table(
        city,
        arguments.table,
        destination(arguments),
        choices=choices_of(arguments),
        resolution=arguments.resolution,
        run=arguments.run,
    )
    what = f"the {arguments.table}" if arguments.table in ("model", "module") else f"{written.rows:,} rows"
    data = {"city": city.name, "table": arguments.table, "rows": written.rows, "out": written.out}
    return Summary(data | {"out_of_date": written.out_of_date}, f"Wrote {what} to {written.out}")


def search(arguments: Namespace) -> Summary:
    """List the roads that are most like a road, a route, a photo or a text."""
    from garner_ray.api.outputs import TableFile
    from garner_ray.api.reports import located_hits

    file = TableFile(destination(arguments)) if arguments.out else None
    name, city = finished_city(arguments)
    found = city.search(
        road=arguments.road,
        route=arguments.route,
        photo=arguments.photo,
        text=arguments.text,
        queries=arguments.queries,
        top=arguments.top,
        min_distance_m=arguments.min_distance_m,
        distinct=arguments.distinct,
        why=arguments.why,
        calibrate=arguments.calibrate,
        in_cities=other_cities(arguments, arguments.in_city),
    )
    if file:
        file.write(found, "search", city)
    hits = located_hits(found)
    shown = {column: template for column, template in _SEARCH_COLUMN_FORMATS.items() if column in hits}
    results = records(hits[list(shown)])
    if not arguments.calibrate:
        shown.pop("confidence", None)
    text = records_table(results, shown) if results else "No road lies that far away."
    return Summary({"city": name, "results": results}, text)


def report(arguments: Namespace) -> Summary:
    """Write the city's map as one HTML file."""
    from garner_ray.api.outputs import write_report

    name, city = finished_city(arguments)
    out = write_report(city, destination(arguments), given_options(arguments, *_MAP_OPTIONS), since=arguments.since)
    return Summary({"city": name, "out": out}, f"Wrote {out}")
