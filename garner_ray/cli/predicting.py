"""`garner predict`, and what it prints."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from garner_ray.cli.results import checked_out, embedded_city
from garner_ray.printing import Summary, markdown_table
from garner_ray.probes import HEADLINE_METRICS, METRIC_NAMES, decimals

if TYPE_CHECKING:
    from garner_ray.results.predict import Prediction


def _number(score: float) -> str:
    return f"{score:.{decimals(score)}f}"


def _score_line(prediction: "Prediction") -> str:
    if not (scores := prediction.scores):
        return f"There is no score on held-out districts: {prediction.no_score_because}."
    found = ", ".join(f"{words} {_number(scores[name])}" for name, words in METRIC_NAMES.items() if name in scores)
    guess = {"classes": "commonest class", "numbers": "mean", "counts": "mean rate"}[prediction.kind]
    metric = HEADLINE_METRICS[prediction.kind]
    baseline = f"{METRIC_NAMES[metric]} {_number(scores[f'baseline_{metric}'])}"
    return f"On held-out districts: {found}. The {guess} alone has {baseline}."


def _report(prediction: "Prediction") -> Iterator[str]:
    metric, table = HEADLINE_METRICS[prediction.kind], prediction.comparison
    yield _score_line(prediction)
    if len(table):
        if outside := int(prediction.roads["outside"].sum()):
            yield f"No score or uncertainty holds for the {outside:,} roads that are marked `outside`."
        served = table.groupby("gap", sort=False)["roads"].first()
        rows = [[METRIC_NAMES[metric], *(f"held-out {gap} (for {count:,} roads)" for gap, count in served.items())]]
        for name, scores in table.groupby("method", sort=False):
            by_gap = scores.set_index("gap")[metric].map(_number)
            rows.append([str(name), *by_gap.reindex(served.index, fill_value="")])
        shares = ", ".join(f"{name} {share:.0%}" for name, share in prediction.importance.items() if share >= 0.005)
        yield f"\n{markdown_table(rows)}"
        yield "Each score includes a margin, since the unlabelled roads may be harder than the held-out ones."
        yield f"What mattered: {shares}." if shares else "Nothing clearly beat guessing the same for every road."


def predict(arguments: Namespace) -> Summary:
    from garner_ray.api import City, open_city
    from garner_ray.results.export import TABLE_ENDINGS, write_frame

    out = checked_out(arguments, TABLE_ENDINGS)
    city = embedded_city(arguments)
    other = open_city(arguments.for_city, city.store.store) if arguments.for_city else None
    prediction = City(city).predict(
        arguments.labels, column=arguments.column, kind=arguments.kind, coverage=arguments.coverage,
        encoding=arguments.encoding, without=arguments.without, for_city=other,
        for_city_labels=arguments.for_city_labels, unknown=arguments.unknown, per_km=arguments.per_km,
    )  # fmt: skip
    rows, labelled = write_frame(prediction.roads, out, "predictions"), int(prediction.roads["label"].count())
    data: dict[str, object] = {"kind": prediction.kind, "labelled": labelled, "rows": rows, "out": out}
    data |= {"scores": prediction.scores, "no_score_because": prediction.no_score_because}
    data |= {"comparison": json.loads(prediction.comparison.to_json(orient="records", double_precision=15))}
    data |= {"importance": prediction.importance, "warnings": prediction.warnings}
    origin = f"of {arguments.for_city}" if other else f"from {labelled:,}"
    what = f"{prediction.kind} per km" if arguments.per_km else prediction.kind
    text = f"Predicted {what} for {rows:,} roads {origin}, and wrote them to {out}"
    return Summary({"city": city.store.name} | data, "\n".join([text, *_report(prediction)]))
