"""`garner predict`, and what it prints."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from garner_ray.cli.arguments import destination, flag_of, given_options, store_of
from garner_ray.cli.results import finished_city, table_or_map_file
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary, markdown_table
from garner_ray.probes.metrics import HEADLINE_METRICS, METRIC_NAMES, score_text

if TYPE_CHECKING:
    from garner_ray.api.prediction import Prediction

_FITTING_OPTIONS = (
    "labels", "column", "kind", "coverage", "encoding", "without", "for_city_labels", "unknown", "per_km",
)  # fmt: skip
_LEAST_SHARE_SHOWN = 0.005
_REASONS_SHOWN = 5


def _comparison_table(prediction: "Prediction") -> str:
    """Return the headline score of each method, with a column for each way of holding roads out."""
    metric = HEADLINE_METRICS[prediction.kind]
    roads_by_gap = prediction.comparison.groupby("gap", sort=False)["roads"].first()
    rows = [[METRIC_NAMES[metric], *(f"held-out {gap} (for {count:,} roads)" for gap, count in roads_by_gap.items())]]
    for method, scores in prediction.comparison.groupby("method", sort=False):
        by_gap = scores.set_index("gap")[metric].map(score_text)
        rows.append([str(method), *by_gap.reindex(roads_by_gap.index, fill_value="")])
    return markdown_table(rows)


def _lines_on_scores(prediction: "Prediction") -> list[str]:
    from garner_ray.api.reports import score_line

    lines = [score_line(prediction)]
    if not len(prediction.comparison):
        return lines
    outside = int(prediction.roads["outside"].sum())
    if outside:
        lines.append(f"No score or uncertainty holds for the {outside:,} roads that are marked `outside`.")
    lines.append(f"\n{_comparison_table(prediction)}")
    lines.append("Each score includes a margin, since the unlabelled roads may be harder than the held-out ones.")
    shares = [f"{name} {share:.0%}" for name, share in prediction.importance.items() if share >= _LEAST_SHARE_SHOWN]
    if shares:
        lines.append(f"What mattered: {', '.join(shares)}.")
    else:
        lines.append("Nothing clearly beat guessing the same for every road.")
    return lines


def _refuse_contradictions(arguments: Namespace) -> None:
    for_fitting = list(given_options(arguments, *_FITTING_OPTIONS, "for_city", "save"))
    if arguments.predictor and for_fitting:
        flag = flag_of(for_fitting[0])
        raise GarnerError(f"{flag} has no effect on a --predictor, which is fitted already. Leave it out.")
    if arguments.for_city and arguments.save:
        raise GarnerError("--save keeps the predictor of one city's own labels. Leave out --for-city.")


def predict(arguments: Namespace) -> Summary:
    """Predict every road from labels or with a saved predictor, write the result, and report its scores."""
    from garner_ray.api.city import open_city
    from garner_ray.api.outputs import PredictorFile
    from garner_ray.api.prediction import Predictor

    name, city = finished_city(arguments)
    _refuse_contradictions(arguments)
    other = open_city(arguments.for_city, store_of(arguments)) if arguments.for_city else None
    file = table_or_map_file(arguments, other or city)
    if file is None:
        raise GarnerError("--out is empty. Name the file to write.")
    predictor_file = PredictorFile(destination(arguments, "save")) if arguments.save else None
    if arguments.predictor:
        prediction = Predictor.load(arguments.predictor).predict(city)
    else:
        prediction = city.predict(for_city=other, **given_options(arguments, *_FITTING_OPTIONS))
    why = prediction.explain() if arguments.why else None
    file.write_prediction(prediction, why)

    rows = len(prediction.roads)
    labelled = int(prediction.roads["label"].count())
    origin = f"of {arguments.for_city or name}" if other or arguments.predictor else f"from {labelled:,}"
    what = f"{prediction.kind} per km" if prediction.fit.per_km else prediction.kind
    lines = [f"Predicted {what} for {rows:,} roads {origin}, and wrote them to {file.uri}"]
    lines += _lines_on_scores(prediction)
    data: dict[str, Any] = {"city": name, "kind": prediction.kind, "labelled": labelled, "rows": rows, "out": file.uri}
    if why:
        data |= {"reasons": why.inputs.to_dict(), "covered": why.covered}
        effects = [f"{reason} {score_text(effect)}" for reason, effect in why.inputs[:_REASONS_SHOWN].items()]
        lines.append(
            f"The inputs with the largest mean effect: {', '.join(effects) or 'none'}. "
            f"Named inputs cover {why.covered:.0%} of the blend."
        )
    if predictor_file:
        predictor_file.write(prediction)
        data["saved"] = {"path": predictor_file.uri, "holds_labels": labelled}
        lines.append(
            f"Saved the predictor to {predictor_file.uri}. It holds your {labelled:,} labels and where they lie: "
            "share it only as you would those."
        )
    data |= {
        "scores": prediction.scores,
        "no_score_because": prediction.no_score_because,
        "comparison": json.loads(prediction.comparison.to_json(orient="records", double_precision=15)),
        "importance": prediction.importance,
        "warnings": prediction.warnings,
    }
    return Summary(data, "\n".join(lines))
