"""Finds the function that runs each command. Heavy libraries are imported by the commands that use them."""

from argparse import Namespace

from garner_ray.cli import analysis, building, predicting, results, scoring, upkeep
from garner_ray.printing import Summary
from garner_ray.stages.evaluate import EVALUATE

_COMMANDS = {
    EVALUATE.command: scoring.evaluate,
    "sweep": scoring.sweep,
    "download": building.download,
    "paper-tables": building.paper_tables,
    "pretrain": building.pretrain,
    "demo": building.demo,
    "doctor": upkeep.doctor,
    "inspect": upkeep.inspect,
    "status": upkeep.status,
    "clean": upkeep.clean,
    "export": results.export,
    "search": results.search,
    "predict": predicting.predict,
    "report": results.report,
    "diff": analysis.diff,
    "runs": analysis.list_runs,
    "compare": analysis.compare,
    "types": analysis.types,
    "survey": analysis.survey,
    "embed": analysis.embed,
}


def run_command(arguments: Namespace) -> Summary:
    """Run the parsed command. One without a function of its own runs the pipeline up to its stage."""
    return _COMMANDS.get(arguments.command, building.run)(arguments)
