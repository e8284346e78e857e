"""Defines the commands that use a finished city, and their options."""

from argparse import ArgumentParser
from collections.abc import Callable

from garner_ray.api.finished import exportable_tables
from garner_ray.store.runs import PREVIOUS

Add = Callable[[str, str], ArgumentParser]
"""Adds a command, given its name and its summary."""

COLUMN_HELP = "the column that holds the labels, if the file has several"
_KIND_HELP = "the labels' type; with counts, each row is an event such as a crash"
_TABLE_OR_MAP = "a .parquet, .gpkg or .csv table, or an .html map"


def _add_map_options(command: ArgumentParser) -> None:
    page = command.add_argument_group("options of a map")
    page.add_argument("--colour-by", metavar="NAME", action="append", help="an input, phrase or column to open with")
    page.add_argument("--credit", dest="credits", metavar="TEXT", action="append", help="attribution for your data")
    page.add_argument("--own-photos", action="store_true", default=None, help="put thumbnails of your own photos in")
    page.add_argument("--photos-mb", type=float, metavar="MB", help="the room for thumbnails (default: 5)")
    page.add_argument("--base-map", metavar="URL", help="raster tiles for the page's switch (default: OpenStreetMap's)")


def _add_label_options(command: ArgumentParser, meaning: str) -> None:
    command.add_argument("--labels", metavar="FILE", help=f"{meaning}: a table, polygons, lines or events")
    command.add_argument("--column", metavar="NAME", help=f"{COLUMN_HELP}; without --labels, a column of the roads")
    command.add_argument("--encoding", metavar="NAME", help="text encoding of the labels' file, such as cp1250")
    command.add_argument("--kind", choices=["auto", "classes", "numbers", "counts"], help=_KIND_HELP)
    command.add_argument("--unknown", metavar="CODE", action="append", help="a label that means no value")


def _add_uses(add: Add) -> None:
    export = add("export", "write a table, the graphs or the model as one file")
    export.add_argument("--table", default="embeddings", choices=exportable_tables(), help="what to write")
    export.add_argument("--resolution", type=int, metavar="N", help="H3 resolution for --table cells (default: 8)")
    export.add_argument("--recipe", metavar="MODULE:CLASS", help="your own recipe, to import for --table module")
    formats = (
        ".parquet, .gpkg, .csv, .npy or .npz; .npz or .dgl for the graph; those or .pt for the views; "
        ".safetensors for the model and the module"
    )
    export.add_argument("--out", metavar="FILE", required=True, help=f"the file to write: {formats}")

    search = add("search", "find the roads most like a road, a photo or a text")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--road", metavar="ID", action="append", help="a road_id to match; repeat to join roads")
    query.add_argument("--route", metavar="FILE", help="a route to match: a file of lines, or a table of road_ids")
    query.add_argument("--queries", metavar="DIR|TABLE", help="many queries at once: a folder of photos, or a table")
    query.add_argument("--photo", metavar="FILE", help="a photo, to find the roads where it may have been taken")
    query.add_argument("--text", help="a description to match, if the city's encoder is a CLIP model")
    search.add_argument("--top", type=int, default=10, metavar="N", help="how many roads to list (default: 10)")
    search.add_argument("--min-distance-m", type=float, default=0, metavar="M", help="least distance from --road")
    search.add_argument("--no-distinct", dest="distinct", action="store_false", help="allow several hits per place")
    search.add_argument("--why", action="store_true", help="say in what each result agrees with --road, and differs")
    search.add_argument("--calibrate", metavar="TABLE", help="located photos like the queries, to give a confidence")
    where = search.add_mutually_exclusive_group()
    where.add_argument("--in-city", metavar="CITY", action="append", default=[], help="look in this other city instead")
    where.add_argument("--all-cities", action="store_true", help="look in all the store's other cities instead")
    search.add_argument("--out", metavar="FILE", help="also write the results to a .parquet, .gpkg or .csv file")

    predict = add("predict", "predict a class, a number or a count for every road, from labels on a few")
    _add_label_options(predict, "known labels")
    predict.add_argument("--out", metavar="FILE", required=True, help=f"the file to write: {_TABLE_OR_MAP}")
    predict.add_argument("--why", action="store_true", help="add each road's main reasons, and like labelled roads")
    predict.add_argument("--save", metavar="FILE", help="write the predictor, which holds the labels, to a .json file")
    predict.add_argument("--predictor", metavar="FILE", help="apply a saved predictor, in place of --labels")
    predict.add_argument("--per-km", action="store_true", help="give counts of events as rates for each kilometre")
    predict.add_argument("--coverage", type=float, metavar="P", help="interval coverage (default: 0.9)")
    predict.add_argument("--without", metavar="NAME", action="append", default=[], help="an input to leave out")
    predict.add_argument("--for-city", metavar="NAME", help="predict for another city that has the same model")
    predict.add_argument("--for-city-labels", metavar="FILE", help="labels on some roads of the --for-city city")

    report = add("report", "write a map of the embeddings, as one HTML file that works offline")
    report.add_argument("--out", metavar="FILE", required=True, help="the .html file to write")
    report.add_argument("--since", metavar="RUN", help=f"also show the change from a run, such as {PREVIOUS}")
    for command in (predict, report):
        _add_map_options(command)


def _add_analyses(add: Add) -> None:
    diff = add("diff", "compare two versions of a city: the roads that came, went, changed and moved")
    diff.add_argument("--since", metavar="RUN", default=PREVIOUS, help=f"the earlier run (default: {PREVIOUS})")
    diff.add_argument("--top", type=int, default=10, metavar="N", help="how many streets to list (default: 10)")

    compare = add("compare", "say in what two roads agree and differ")
    for name in ("first", "second"):
        compare.add_argument(name, metavar="ROAD_ID")
    compare.add_argument("--top", type=int, default=5, metavar="N", help="how many inputs of each kind (default: 5)")

    types = add("types", "group the streets into types, and describe each")
    types.add_argument("--count", type=int, metavar="N", help="how many types (default: the steadiest of 5 to 9)")
    others = types.add_mutually_exclusive_group()
    others.add_argument("--with-city", metavar="CITY", action="append", default=[], help="also group this city's")
    others.add_argument("--all-cities", action="store_true", help="also group those of all the store's other cities")

    survey = add("survey", "choose the streets whose labels would teach the most")
    survey.add_argument("--budget", type=int, required=True, metavar="N", help="how many streets to choose")
    _add_label_options(survey, "the labels so far")
    survey.add_argument("--among", metavar="FILE", help="choose only from these: a table of road_id, or polygons")

    for command in (types, survey):
        command.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    for command in (diff, types, survey):
        command.add_argument("--out", metavar="FILE", help=f"also write {_TABLE_OR_MAP}")
        _add_map_options(command)

    embed = add("embed", "give a vector to each of your points, polygons, routes or GPS traces")
    embed.add_argument("shapes", metavar="FILE", help="a GIS or GPX file, or a table with lon and lat or WKT")
    embed.add_argument("--out", metavar="FILE", required=True, help="the file to write: .parquet, .gpkg, .csv or .npy")
    embed.add_argument("--trace-by", metavar="COLUMN", help="join the points that share this column into GPS traces")
    embed.add_argument("--radius-m", type=float, default=0, metavar="M", help="take all roads this near to each shape")
    embed.add_argument("--layer", metavar="NAME", help="the layer to read, if the file has several")
    embed.add_argument("--encoding", metavar="NAME", help="text encoding of the file, such as cp1250")


def add_result_commands(add: Add) -> None:
    """Define the commands that read a finished city, each through `add`."""

    def add_for_a_run(name: str, summary: str) -> ArgumentParser:
        command = add(name, summary)
        command.add_argument("--run", metavar="NAME", help="use this named run, and not the latest")
        return command

    _add_uses(add_for_a_run)
    _add_analyses(add_for_a_run)
    runs = add("runs", "compare a city's runs in one table")
    _add_label_options(runs, "labels to score every run on")
    runs.add_argument("--tensorboard", metavar="DIR", help="write the runs' losses to this folder")
    runs.add_argument("--remove", metavar="NAME", help="forget a named run, so that clean removes its files")
