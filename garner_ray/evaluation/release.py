"""Converts the authors' data release into files that the pipeline reads. Row i of each array is road i."""

import logging
import os
import pickle
import zipfile
from importlib.util import find_spec
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.stats import rankdata

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError, first_line
from garner_ray.geo.lines import measure
from garner_ray.readers.layers import read_layer
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

_EDGES = "data_processed/edges.geojson"
_READ_ERRORS = (OSError, ValueError, KeyError, RuntimeError, AttributeError, pickle.UnpicklingError, zipfile.BadZipFile)


def release_cities(release: str, only: str | None) -> list[Path]:
    """Return the folder of each city in the unpacked release, or of the `only` one."""
    root = Path(release).expanduser()
    places = [root, *sorted(root.glob("*")), *sorted(root.glob("data/*"))]
    found = [place for place in places if (place / _EDGES).is_file() and only in (None, place.name)]
    if not found:
        expected = f"{only or '<city>'}/{_EDGES}"
        raise GarnerError(f"{release} has no {expected}. Give the local folder of the unpacked release.")
    return found


def _order_error(path: Path, evidence: str) -> GarnerError:
    return GarnerError(f"{path} is not in the order of edges.geojson: {evidence}. Unpack the release again.")


def _read_array(path: Path, road_count: int) -> Array:
    import torch

    try:
        if path.suffix == ".npz":
            values = np.load(path, allow_pickle=False)["arr_0"]
        else:
            values = torch.load(path, map_location="cpu", weights_only=True).detach().float().numpy()
    except _READ_ERRORS as error:
        raise GarnerError(f"Cannot read {path} as plain numbers: {first_line(error)}") from None
    if len(values) != road_count:
        raise _order_error(path, f"it has {len(values):,} rows for {road_count:,} roads")
    return np.asarray(values)


def _check_junction_graph(path: Path, edges: gpd.GeoDataFrame) -> None:
    if not path.is_file() or not find_spec("dgl"):
        log.warning(f"{path.name} was not compared with edges.geojson: that takes the file, and the dgl extra")
        return
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl

    starts, ends = dgl.load_graphs(str(path))[0][0].edges()
    if not (np.array_equal(starts, edges["u"]) and np.array_equal(ends, edges["v"])):
        raise _order_error(path, "its edges join other junctions")


def _check_attributes(path: Path, attributes: Array, length_m: Array) -> None:
    with np.errstate(invalid="ignore", divide="ignore"):
        agreement = np.corrcoef(rankdata(np.column_stack([length_m, attributes]), axis=0), rowvar=False)[0, 1:]
    if np.nan_to_num(agreement).max() < 0.9:
        raise _order_error(path, "none of its columns follows the roads' lengths")


def _check_photo_vectors(path: Path, vectors: Array, edges: gpd.GeoDataFrame) -> None:
    """Check the order of the rows by the fact that both directions of a street have the same photos."""
    ends = edges[["u", "v"]].reset_index().drop_duplicates(["u", "v"], keep=False)
    twins = ends.merge(ends, left_on=["u", "v"], right_on=["v", "u"])
    sums = vectors.sum(axis=1, dtype=np.float64)
    one = sums[twins["index_x"]]
    other = sums[twins["index_y"]]
    has_photos = (one != 0) | (other != 0)
    if has_photos.any() and np.isclose(one, other, rtol=1e-3, atol=1e-3)[has_photos].mean() < 0.8:
        raise _order_error(path, "the two directions of a street have different vectors")


def import_release(folder: Path, city: CityStore) -> Choices:
    """Write the converted files into the city's folder, and return the choices that point to them."""
    edges = read_layer(folder / _EDGES, label=str(folder / _EDGES), shape="LineString")
    if not {"u", "v"} <= set(edges):
        raise GarnerError(f"{folder / _EDGES} has no u and v. Unpack the release again.")
    count = len(edges)
    ids = np.arange(len(edges)).astype(str)
    length_m, _, _ = measure(np.array(edges.geometry.values))
    _check_junction_graph(folder / f"data_processed/{folder.name}_roadnet.bin", edges)
    path = folder / "data_processed/road_feat.npz"
    attributes = _read_array(path, count)
    _check_attributes(path, attributes, length_m)
    path = folder / "data_processed/svi_emb/svi_emb_on_road_50.pt"
    vectors = _read_array(path, count)
    _check_photo_vectors(path, vectors, edges)

    choices = {
        ROADS.key("source"): city.uri("release/roads.parquet"),
        GRAPHS.key("road_vectors"): city.uri("release/vectors.parquet"),
    }
    roads = edges[["u", "v", "geometry"]].assign(road_id=ids, length_m=length_m, attributes=list(attributes))
    with files.writing(choices[ROADS.key("source")]) as out:
        roads.to_parquet(out)
    with files.writing(choices[GRAPHS.key("road_vectors")]) as out:
        has_photos = vectors.any(axis=1)
        pq.write_table(pa.table({"road_id": ids[has_photos], "embedding": vector_column(vectors[has_photos])}), out)
    path = folder / "task/road_function.npz"
    if path.is_file():
        classes = pd.DataFrame({"road_id": ids, "function": _read_array(path, count).astype(int).ravel()})
        choices[EVALUATE.key("function")] = city.uri("release/function.csv")
        files.write(choices[EVALUATE.key("function")], classes[classes["function"] >= 0].to_csv(index=False).encode())
    path = folder / "task/average_speed.csv"
    if path.is_file():
        highest = pd.read_csv(path)["road_id"].max()
        if highest >= count:
            raise _order_error(path, f"it names road {highest}, and there are {count:,}")
        choices[EVALUATE.key("speeds")] = city.uri("release/speeds.csv")
        files.write(choices[EVALUATE.key("speeds")], path.read_bytes())
    return dict(choices)
