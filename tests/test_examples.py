import re
import subprocess
import sys

from cluster.local import REPOSITORY


def test_the_travel_time_example_learns_from_the_vectors_and_not_from_random_ones(data, garner, tmp_path):
    where = ["--store", tmp_path / "store", "--city", "manhattan"]
    garner("run", *where, "--roads", data / "manhattan/roads.gpkg", "--no-images")
    paths = {"module": tmp_path / "module.safetensors", "roads": tmp_path / "roads.parquet"}
    for table, path in paths.items():
        garner("export", *where, "--table", table, "--out", path)
    command = [sys.executable, REPOSITORY / "examples/travel_time.py", *paths.values(), data / "manhattan/speeds.csv"]
    printed = subprocess.check_output([*command, "--steps", "25"], text=True)
    errors = {name: float(error) for name, error in re.findall(r"\| (.+?) \| ([0-9.]+) ±", printed)}
    assert max(errors["frozen"], errors["tuned"]) < 0.9 * min(errors["random"], errors["one speed for all roads"])
    # Gains and losses can cancel in the mean, so the effect of tuning is looked for in the folds.
    by_fold = dict(re.findall(r"\| (.+?) \| .+ s \| (.+) \|", printed))
    assert by_fold["frozen"] != by_fold["tuned"]
