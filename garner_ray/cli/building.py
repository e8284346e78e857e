"""The commands that run stages: `run`, a stage's own, `download`, `paper-tables`, `pretrain` and `demo`."""

from argparse import Namespace

from garner_ray.api.building import Build, download_encoder
from garner_ray.cli.arguments import choices_of, destination, store_of, typed_choices
from garner_ray.cli.costs import line_of_plan, summary_of_plan, total_of_plans
from garner_ray.cli.summaries import summary_of_cities, summary_of_run, summary_of_runs
from garner_ray.errors import GarnerError
from garner_ray.pipeline import pretraining
from garner_ray.pipeline.downloading import Downloaded
from garner_ray.pipeline.many_cities import ByCity
from garner_ray.pipeline.planning import Plan
from garner_ray.printing import Summary
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore, list_cities


def build_of(arguments: Namespace) -> Build:
    """Return the request that a stage's command makes."""
    choices = choices_of(arguments)
    from_config_file = frozenset(choices).difference(typed_choices(arguments))
    return Build(arguments.last, choices, getattr(arguments, "run", None), from_config_file)


def _city_name(arguments: Namespace, build: Build) -> str | None:
    """Return the one city that the command names or implies, or None if it is for many."""
    if arguments.city_list is None:
        return ROADS.city_name(build.choices) if arguments.city is None else arguments.city
    if arguments.city is not None:
        raise GarnerError("--city and --cities contradict each other. Give one of them.")
    return None


def _dry_run(store: str, plans: ByCity[Plan], *, is_of_one: bool) -> Summary:
    if is_of_one:
        (summary,) = plans.map(summary_of_plan).done.values()
    else:
        summary = summary_of_cities(store, plans.map(line_of_plan), total_of_plans(list(plans.done.values())))
    return Summary(summary.data, f"{summary.text}\nThis was a dry run: nothing has changed.")


def run(arguments: Namespace) -> Summary:
    """Run the pipeline up to the command's stage, for the city that is named or implied, or else for many."""
    store = store_of(arguments)
    build = build_of(arguments)
    name = _city_name(arguments, build)
    if arguments.dry_run:
        return _dry_run(store, build.plans(store, name, arguments.city_list), is_of_one=name is not None)
    if name is None:
        return summary_of_runs(store, build.of_cities(store, arguments.city_list, summary_of_run))
    city = CityStore(store, name)
    return summary_of_run(city, build.of_city(city))


def _summary_of_download(city: CityStore, found: Downloaded) -> Summary:
    parts = [f"{count:,} {what}" for what, count in found.counts.items()]
    if found.encoder:
        parts.append(f"the encoder {found.encoder}")
    text = f"{city.name} has {', '.join(parts)}" if parts else f"{city.name} needs nothing from the network"
    return Summary({"city": city.name, "encoder": found.encoder, **found.counts}, text)


def download(arguments: Namespace) -> Summary:
    """Fetch the maps, photos and weights that `run` with the same options needs. With no city, fetch the encoder."""
    store = store_of(arguments)
    build = build_of(arguments)
    name = _city_name(arguments, build)
    names_no_city = name is None and arguments.city_list is None
    if names_no_city and (IMAGES.key("encoder") in build.choices or not list_cities(store)):
        encoder = download_encoder(build.choices)
        return Summary({"encoder": encoder}, f"The encoder {encoder} is at hand")
    return summary_of_cities(store, build.downloads(store, name, arguments.city_list).map(_summary_of_download))


def paper_tables(arguments: Namespace) -> Summary:
    """Score the paper's methods on each city of the authors' release."""
    from garner_ray.evaluation.paper_tables import score_release

    store = store_of(arguments)
    outcomes = score_release(arguments.release, store, choices_of(arguments), only=arguments.city)
    return summary_of_cities(store, ByCity(len(outcomes), done=outcomes).map(summary_of_run))


def pretrain(arguments: Namespace) -> Summary:
    """Train one network on several maps, and write it for other cities to start from."""
    store = store_of(arguments)
    out = destination(arguments).checked([".safetensors"])
    done = pretraining.pretrain(store, arguments.maps, choices_of(arguments), host_name=arguments.city, out=out)
    text = f"Trained on {done.roads:,} roads of {len(done.cities)} networks for {done.counts['steps']:,} steps."
    data = {"out": out, "cities": done.cities, "roads": done.roads, "counts": done.counts}
    return Summary(data, f"{text}\nWrote {out}")


def demo(arguments: Namespace) -> Summary:
    """Build central Helsinki with drawn pictures, and say where its report is."""
    from garner_ray.demo.helsinki import CITY, NOTICE, run_demo

    city = CityStore(store_of(arguments), arguments.city or CITY)
    outcomes, report = run_demo(city, choices_of(arguments))
    summary = summary_of_run(city, outcomes)
    text = f"{summary.text}\n{NOTICE}\nOpen the map: {report}"
    return Summary(summary.data | {"notice": NOTICE, "report": report}, text)
