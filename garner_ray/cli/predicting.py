"""`garner predict`, and what it prints."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING

from garner_ray.cli.results import checked_out, embedded_city
from garner_ray.printing import Summary, markdown_table
from garner_ray.probes import METRIC_NAMES

if TYPE_CHECKING:
    from garner_ray.results.predict import Prediction


def _score_line(prediction: "Prediction") -> str:
    scores = prediction.scores
    if not scores:
        return "There is no score: the labels all lie in one district."
    found = ", ".join(f"{words} {scores[name]:.2f}" for name, words in METRIC_NAMES.items() if name in scores)
    if prediction.kind == "classes":
        return (
            f"On held-out districts: {found}. The commonest class alone has Micro-F1 {scores['baseline_micro_f1']:.2f}."
        )
    return f"On held-out districts: {found}. The mean alone has MAE {scores['baseline_mae']:.2f}."


def _comparison(prediction: "Prediction") -> str:
    metric, table = "mae" if prediction.kind == "numbers" else "micro_f1", prediction.comparison
    served = table.groupby("gap", sort=False)["roads"].first()
    rows = [[METRIC_NAMES[metric], *(f"held-out {gap} (for {count:,} roads)" for gap, count in served.items())]]
    rows += [[name, *map("{:.2f}".format, of)] for name, of in table.groupby("method", sort=False)[metric]]
    shares = ", ".join(f"{name} {share:.0%}" for name, share in prediction.importance.items() if share >= 0.005)
    return f"{markdown_table(rows)}\nWhat mattered: {shares or 'nothing beat the mean'}."


def predict(arguments: Namespace) -> Summary:
    from garner_ray.api import City, open_city
    from garner_ray.results.export import TABLE_ENDINGS, write_frame

    out = checked_out(arguments, TABLE_ENDINGS)
    city = embedded_city(arguments)
    options = {name: getattr(arguments, name) for name in ("column", "kind", "coverage", "encoding", "without")}
    other = open_city(arguments.for_city, city.store.store) if arguments.for_city else None
    prediction = City(city).predict(arguments.labels, for_city=other, **options)
    rows, labelled = write_frame(prediction.roads, out, "predictions"), int(prediction.roads["label"].count())
    data: dict[str, object] = {"kind": prediction.kind, "labelled": labelled, "rows": rows, "out": out}
    data |= {"scores": prediction.scores}
    data |= {"comparison": json.loads(prediction.comparison.to_json(orient="records"))}
    data |= {"importance": prediction.importance, "warnings": prediction.warnings}
    origin = f"of {arguments.for_city}" if other else f"from {labelled:,}"
    text = f"Predicted {prediction.kind} for {rows:,} roads {origin}, and wrote them to {out}"
    return Summary({"city": city.store.name} | data, f"{text}\n{_score_line(prediction)}\n\n{_comparison(prediction)}")
