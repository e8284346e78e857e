"""The commands that check and tidy: `status`, `clean`, `doctor` and `inspect`."""

from argparse import Namespace
from collections.abc import Callable

from garner_ray.cli.arguments import choices_of, store_of, stored_cities
from garner_ray.cli.summaries import summary_of_cities, summary_of_status, summary_of_statuses
from garner_ray.cli.unread import refuse_unread_by_inspect
from garner_ray.maintenance.cleaning import Cleaned, clean_city
from garner_ray.maintenance.status import city_status
from garner_ray.pipeline.many_cities import ByCity, for_each_city
from garner_ray.printing import Summary
from garner_ray.store.city import CityStore


def _of_one_or_all(
    arguments: Namespace,
    work: Callable[[CityStore], Summary],
    join: Callable[[str, ByCity[Summary]], Summary] = summary_of_cities,
) -> Summary:
    """Return the summary of `work` on the named city, or else the joined summaries of all the store's cities."""
    cities = stored_cities(arguments)
    if arguments.city:
        return work(cities[0])
    return join(store_of(arguments), for_each_city(cities, work))


def status(arguments: Namespace) -> Summary:
    """Show what is done, partial and out of date."""
    choices = choices_of(arguments)
    return _of_one_or_all(
        arguments, lambda city: summary_of_status(city, city_status(city, choices)), summary_of_statuses
    )


def _size_text(sizes: dict[str, int]) -> str:
    return f"{len(sizes):,} files, {sum(sizes.values()) / 2**20:,.1f} MiB"


def _summary_of_cleaning(city: CityStore, cleaned: Cleaned, *, dry_run: bool) -> Summary:
    paths = [city.uri(path) for path in cleaned.removed]
    lines = [f"{city.name}: {'would remove' if dry_run else 'removed'} {_size_text(cleaned.removed)}"]
    if dry_run:
        lines += [f"  {path}" for path in paths]
    if cleaned.kept_vectors:
        size = _size_text(cleaned.kept_vectors)
        lines.append(f"Image vectors that are not in use stay ({size}). --drop-vectors removes them.")
    if cleaned.kept_models:
        size = _size_text(cleaned.kept_models)
        lines.append(f"Earlier models stay ({size}), since a saved predictor may need one. See --drop-models.")
    totals = {"city": city.name, "files": len(paths), "bytes": sum(cleaned.removed.values())}
    return Summary(totals | {"removed": not dry_run, "paths": paths}, "\n".join(lines))


def clean(arguments: Namespace) -> Summary:
    """Remove the files that are no longer needed, or only list them."""

    def clean_one(city: CityStore) -> Summary:
        cleaned = clean_city(
            city,
            choices_of(arguments),
            dry_run=arguments.dry_run,
            drop_vectors=arguments.drop_vectors,
            drop_models=arguments.drop_models,
        )
        return _summary_of_cleaning(city, cleaned, dry_run=arguments.dry_run)

    return _of_one_or_all(arguments, clean_one)


def doctor(arguments: Namespace) -> Summary:
    """Check that every node has what a long run needs."""
    from garner_ray.doctor.checkup import check_machines
    from garner_ray.doctor.findings import as_json, as_text

    findings = check_machines(store_of(arguments), arguments.city, choices_of(arguments))
    return Summary(as_json(findings), as_text(findings))


def inspect(arguments: Namespace) -> Summary:
    """Show how a file would be read, as the kind that `--as` gives or else as the likeliest."""
    from garner_ray.inspection.previews import Inspection

    inspection = Inspection(
        arguments.file, choices_of(arguments), store=store_of(arguments), city=arguments.city, column=arguments.column
    )
    kind = arguments.kind or inspection.guess_kind()
    refuse_unread_by_inspect(arguments, kind)
    found = inspection.preview(kind, has_config_file=bool(arguments.config))
    hint = "" if arguments.kind else " (if that is wrong, add --as map, photos, labels or layer)"
    return Summary({"kind": kind} | found.data, f"Read as {kind}{hint}\n{found.text}")
