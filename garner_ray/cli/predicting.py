"""`garner predict`, and what it prints."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from garner_ray.cli.results import checked_out, embedded_city, page_options, write_table_or_map
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary, markdown_table
from garner_ray.probes.metrics import HEADLINE_METRICS, METRIC_NAMES, score_text
from garner_ray.store.city import existing_city

if TYPE_CHECKING:
    from garner_ray.analysis.embedded import EmbeddedCity
    from garner_ray.api import Prediction


def _report(prediction: "Prediction") -> Iterator[str]:
    from garner_ray.analysis.predict.prediction import score_line

    metric = HEADLINE_METRICS[prediction.kind]
    table = prediction.comparison
    yield score_line(prediction)
    if len(table):
        outside = int(prediction.roads["outside"].sum())
        if outside:
            yield f"No score or uncertainty holds for the {outside:,} roads that are marked `outside`."
        served = table.groupby("gap", sort=False)["roads"].first()
        rows = [[METRIC_NAMES[metric], *(f"held-out {gap} (for {count:,} roads)" for gap, count in served.items())]]
        for name, scores in table.groupby("method", sort=False):
            by_gap = scores.set_index("gap")[metric].map(score_text)
            rows.append([str(name), *by_gap.reindex(served.index, fill_value="")])
        shares = ", ".join(f"{name} {share:.0%}" for name, share in prediction.importance.items() if share >= 0.005)
        yield f"\n{markdown_table(rows)}"
        yield "Each score includes a margin, since the unlabelled roads may be harder than the held-out ones."
        yield f"What mattered: {shares}." if shares else "Nothing clearly beat guessing the same for every road."


def _prediction(arguments: Namespace, city: "EmbeddedCity") -> "Prediction":
    from garner_ray.api import City, Predictor, open_city

    names = ("labels", "column", "kind", "coverage", "encoding", "without", "for_city_labels", "unknown", "per_km")
    given = {name: vars(arguments)[name] for name in (*names, "for_city")}
    given = {name: value for name, value in given.items() if value not in (None, []) and value is not False}
    if arguments.predictor:
        for name in [*given, *["save"] * bool(arguments.save)]:
            raise GarnerError(
                f"--{name.replace('_', '-')} has no effect on a --predictor, which is fitted already. Leave it out."
            )
        return Predictor.load(arguments.predictor).predict(City(city))
    if arguments.for_city:
        if arguments.save:
            raise GarnerError("--save keeps the predictor of one city's own labels. Leave out --for-city.")
        given["for_city"] = open_city(arguments.for_city, city.store.store)
    return City(city).predict(**given)


def predict(arguments: Namespace) -> Summary:
    from garner_ray.analysis.embedded import EmbeddedCity, before_own_columns
    from garner_ray.analysis.predict.predictor import PREDICTOR_ENDINGS
    from garner_ray.report.views import of_prediction

    city = embedded_city(arguments)
    mapped = EmbeddedCity(existing_city(city.store.store, arguments.for_city)) if arguments.for_city else city
    out, options = page_options(arguments, mapped)
    saved = arguments.save and checked_out(arguments, PREDICTOR_ENDINGS, "save")
    prediction = _prediction(arguments, city)
    roads = prediction.roads
    lines = list(_report(prediction))
    labelled = int(prediction.roads["label"].count())
    data: dict[str, object] = {"kind": prediction.kind, "labelled": labelled, "rows": len(roads), "out": out}
    why = prediction.explain() if arguments.why else None
    if why:
        roads = before_own_columns(roads, why.roads.drop(columns="road_id"))
        data |= {"reasons": why.inputs.to_dict(), "covered": why.covered}
        main = ", ".join(f"{name} {score_text(effect)}" for name, effect in why.inputs[:5].items()) or "none"
        lines.append(
            f"The inputs with the largest mean effect: {main}. Named inputs cover {why.covered:.0%} of the blend."
        )
    write_table_or_map(
        mapped, roads, "predictions", lambda: of_prediction(prediction, why or prediction.explain()), out, options
    )
    if saved:
        prediction.predictor().save(saved)
        data["saved"] = {"path": saved, "holds_labels": labelled}
        lines.append(
            f"Saved the predictor to {saved}. It holds your {labelled:,} labels and where they lie: share it only as "
            "you would those."
        )
    data |= {"scores": prediction.scores, "no_score_because": prediction.no_score_because}
    data |= {"comparison": json.loads(prediction.comparison.to_json(orient="records", double_precision=15))}
    data |= {"importance": prediction.importance, "warnings": prediction.warnings}
    origin = f"of {mapped.store.name}" if arguments.for_city or arguments.predictor else f"from {labelled:,}"
    what = f"{prediction.kind} per km" if prediction.fit.per_km else prediction.kind
    text = f"Predicted {what} for {len(roads):,} roads {origin}, and wrote them to {out}"
    return Summary({"city": city.store.name} | data, "\n".join([text, *lines]))
