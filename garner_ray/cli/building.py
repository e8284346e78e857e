"""The commands that run stages: `run`, a stage's own, `paper-tables`, `pretrain` and `demo`."""

from argparse import Namespace

from garner_ray.api.building import Build
from garner_ray.cli.arguments import choices_of, destination, store_of, typed_choices
from garner_ray.cli.summaries import summary_of_cities, summary_of_run
from garner_ray.pipeline import pretraining
from garner_ray.pipeline.many_cities import ByCity
from garner_ray.printing import Summary
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore


def build_of(arguments: Namespace) -> Build:
    """Return the request that a stage's command makes."""
    choices = choices_of(arguments)
    from_config_file = frozenset(choices).difference(typed_choices(arguments))
    return Build(arguments.last, choices, getattr(arguments, "run", None), from_config_file)


def run(arguments: Namespace) -> Summary:
    """Run the pipeline up to the command's stage, for the city that is named or implied, or else for all."""
    store = store_of(arguments)
    build = build_of(arguments)
    name = ROADS.city_name(build.choices) if arguments.city is None else arguments.city
    if name is None:
        return summary_of_cities(store, build.of_store(store), summary_of_run)
    city = CityStore(store, name)
    return summary_of_run(city, build.of_city(city))


def paper_tables(arguments: Namespace) -> Summary:
    """Score the paper's methods on each city of the authors' release."""
    from garner_ray.evaluation.paper_tables import score_release

    store = store_of(arguments)
    outcomes = score_release(arguments.release, store, choices_of(arguments), only=arguments.city)
    return summary_of_cities(store, ByCity(len(outcomes), done=outcomes), summary_of_run)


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
