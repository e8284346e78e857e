"""Puts a run's plan, and its bill, into words and JSON."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from garner_ray.pipeline.outcomes import Outcomes
from garner_ray.pipeline.planning import Plan, PlannedStage, joined
from garner_ray.printing import Summary, markdown_table
from garner_ray.store.city import CityStore

Bill = dict[str, float]
_SECONDS_IN_AN_HOUR = 3600


def duration_text(seconds: float) -> str:
    """Return a time in seconds, minutes or hours, whichever reads best."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / _SECONDS_IN_AN_HOUR:,.1f} h"


def _size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**20:,.1f} MiB" if size_bytes < 2**30 else f"{size_bytes / 2**30:,.1f} GiB"


def total_bill(bills: Iterable[Mapping[str, float]]) -> Bill:
    """Add up some bills. The peak of memory is that of the largest process in any."""
    total = dict.fromkeys(("seconds", "cpu_hours", "gpu_hours", "peak_memory_bytes", "stored_bytes"), 0.0)
    for bill in bills:
        for name in total:
            total[name] = max(total[name], bill[name]) if name == "peak_memory_bytes" else total[name] + bill[name]
    return total


def bill_of(outcomes: Outcomes) -> Bill:
    """Return what the stages that ran have cost."""
    return total_bill(
        {
            "seconds": manifest.seconds,
            "cpu_hours": manifest.usage["cpu_s"] / _SECONDS_IN_AN_HOUR,
            "gpu_hours": manifest.usage["gpu_s"] / _SECONDS_IN_AN_HOUR,
            "peak_memory_bytes": manifest.usage["peak_bytes"],
            "stored_bytes": manifest.usage["stored_bytes"],
        }
        for manifest in (outcome.manifest for outcome in outcomes.values() if outcome.ran)
        if manifest.usage
    )


def summary_of_bill(bill: Bill) -> Summary:
    """Return the bill as one line, or no line if nothing ran."""
    text = (
        f"Took {duration_text(bill['seconds'])}, {bill['cpu_hours']:,.3f} CPU hours and {bill['gpu_hours']:,.3f} GPU "
        f"hours, with at most {_size_text(bill['peak_memory_bytes'])} in one process. "
        f"Stored {_size_text(bill['stored_bytes'])}."
    )
    return Summary({"bill": bill}, text if bill["peak_memory_bytes"] else "")


def _planned_data(planned: PlannedStage) -> dict[str, Any]:
    data: dict[str, Any] = {"runs": planned.runs, "why": planned.why}
    found = planned.estimate
    if found:
        data |= {"work": found.work, "workers": found.workers.count, "gpus": found.workers.count * found.workers.gpus}
        data |= {"seconds": found.seconds, "stored_bytes": found.stored_bytes}
        data["rate"] = "measured" if planned.measured_on else "assumed"
    return data


def _planned_cells(planned: PlannedStage) -> list[str]:
    found = planned.estimate
    if found is None:
        return ["unknown until `garner download`" if planned.runs else "none: up to date", "", "", "", ""]
    work = f"{found.work} ({planned.why})" if planned.why else found.work
    rate = f"measured here, on {planned.measured_on} earlier runs" if planned.measured_on else "assumed"
    return [work, str(found.workers), duration_text(found.seconds), _size_text(found.stored_bytes), rate]


def _is_known(plan: Plan) -> bool:
    return all(planned.estimate or not planned.runs for planned in plan.values())


def _table_of(plan: Plan) -> Summary:
    """Return a row for each stage of a plan, and the totals."""
    estimates = [planned.estimate for planned in plan.values() if planned.estimate]
    total = {
        "seconds": sum(one.seconds for one in estimates),
        "stored_bytes": sum(one.stored_bytes for one in estimates),
        "is_known": _is_known(plan),
    }
    rows = [["stage", "work", "machines", "time", "storage", "rate"]]
    rows += [[stage.command, *_planned_cells(planned)] for stage, planned in plan.items()]
    if estimates:
        rows.append(["all", "", "", duration_text(total["seconds"]), _size_text(total["stored_bytes"]), ""])
    stages = {stage.command: _planned_data(planned) for stage, planned in plan.items()}
    return Summary({"stages": stages, "plan": total}, markdown_table(rows))


def summary_of_plan(city: CityStore, plan: Plan) -> Summary:
    """Return one city's plan as a table."""
    table = _table_of(plan)
    return Summary({"city": city.name, "store": city.store, **table.data}, f"{city.name}\n{table.text}")


def line_of_plan(city: CityStore, plan: Plan) -> Summary:
    """Return the plan of one city among many: its last stage's work, and its storage."""
    data = summary_of_plan(city, plan).data
    work = [planned.estimate.work for planned in plan.values() if planned.estimate]
    if not _is_known(plan):
        return Summary(data, f"{city.name}: unknown until `garner download`")
    text = f"{work[-1]}, {_size_text(data['plan']['stored_bytes'])}" if work else "up to date"
    return Summary(data, f"{city.name}: {text}")


def total_of_plans(plans: Sequence[Plan]) -> Summary:
    """Return the plan of one command for several cities."""
    table = _table_of(joined(plans))
    unknown = sum(not _is_known(plan) for plan in plans)
    table.data["plan"]["is_known"] = not unknown
    remark = f"\nThat leaves out the cities whose size is unknown: {unknown:,}." if unknown else ""
    return Summary(table.data, table.text + remark)
