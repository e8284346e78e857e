"""A city's training data: X, C, the inputs and the three graphs, for NumPy, PyTorch Geometric and DGL."""

import json
import logging
import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.export.protection import ending_of
from garner_ray.analysis.export.writing import ABOUT_KEY
from garner_ray.analysis.provenance import about_run
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.graphs.sharded import ShardedGraph
from garner_ray.stages.inputs import INPUTS
from garner_ray.store import files

log = logging.getLogger(__name__)

DGL_ENDINGS = (".dgl", ".bin")
VIEW_ENDINGS = (".npz", ".pt", *DGL_ENDINGS)
_NODE_TYPE = "road"


def import_dgl() -> Any:
    """Return the `dgl` module, or raise an error that says how to install it."""
    os.environ.setdefault("DGLBACKEND", "pytorch")
    try:
        return import_module("dgl")
    except ImportError:
        raise GarnerError(
            "A DGL graph needs the dgl extra, on Python 3.11: pip install '.[dgl]'. Or use .npz."
        ) from None


@dataclass(frozen=True, repr=False)
class Views:
    """What a model learns from. Every matrix has a row for each road, in the order of `City.embeddings`."""

    road_ids: Array
    X: Array
    """The paper's road attributes."""
    attribute_names: list[str]
    C: Array
    """The mean vector of each road's photos. A road with none has the city's mean, and a city with none no columns."""
    has_photos: Array
    inputs: Array
    """The other inputs of the default recipes, unscaled, with NaN where one is unknown."""
    input_names: list[str]
    graphs: dict[str, sparse.csr_array]
    """`topology`, `diffusion` and `similarity` as `[target, source]` matrices, normalised, with self-loops."""
    about: dict[str, Any]
    """The city, the recipe, the licence and the like, which a saved file has as its metadata."""

    def __repr__(self) -> str:
        widths = f"X {self.X.shape[1]}, C {self.C.shape[1]}, inputs {self.inputs.shape[1]}"
        return f"<Views of {len(self.road_ids):,} roads: {widths}; {', '.join(self.graphs)}>"

    def edges(self, view: str) -> tuple[Array, Array]:
        """Return a graph as an `edge_index`, whose first row has the sources, and the edges' weights."""
        graph = self.graphs[view].tocoo()
        return np.stack([graph.col, graph.row]).astype(np.int64), graph.data

    def _of_roads(self) -> dict[str, Array]:
        return {"X": self.X, "C": self.C, "has_photos": self.has_photos, "inputs": self.inputs}

    def _names(self) -> dict[str, list[str]]:
        names = {"attribute_names": self.attribute_names, "input_names": self.input_names}
        return {"road_id": self.road_ids.tolist(), **names}

    def arrays(self) -> dict[str, Array]:
        """Return everything as named arrays. Each graph is `<view>_edge_index` and `<view>_edge_weight`."""
        arrays = self._of_roads() | {name: np.array(texts, dtype=str) for name, texts in self._names().items()}
        for view in self.graphs:
            arrays[f"{view}_edge_index"], arrays[f"{view}_edge_weight"] = self.edges(view)
        return arrays

    def _tensors_of_roads(self) -> dict[str, Any]:
        import torch

        return {name: torch.from_numpy(values) for name, values in self._of_roads().items()}

    def _pyg_mapping(self) -> dict[Any, Any]:
        import torch

        nodes = self._tensors_of_roads()
        nodes["x"] = torch.cat([nodes["X"], nodes["C"]], dim=1)
        of_city = self._names() | {ABOUT_KEY: json.dumps(self.about)}
        mapping: dict[Any, Any] = {"_global_store": of_city, _NODE_TYPE: nodes}
        for view in self.graphs:
            index, weights = map(torch.from_numpy, self.edges(view))
            mapping[_NODE_TYPE, view, _NODE_TYPE] = {"edge_index": index, "edge_weight": weights}
        return mapping

    def to_pyg(self) -> Any:
        """Return PyTorch Geometric's `HeteroData`: `road` nodes, whose `x` is `[X, C]`, and edges of each view."""
        try:
            from torch_geometric.data import HeteroData
        except ImportError:
            raise GarnerError("This needs PyTorch Geometric: pip install torch_geometric. Or use `arrays`.") from None
        return HeteroData.from_dict(self._pyg_mapping())

    def to_dgl(self) -> dict[str, Any]:
        """Return a DGL graph for each view, with each edge's `weight`. The nodes of `topology` have the matrices."""
        import torch

        dgl = import_dgl()
        graphs = {}
        for view in self.graphs:
            index, weights = map(torch.from_numpy, self.edges(view))
            graphs[view] = dgl.graph(tuple(index), num_nodes=len(self.road_ids))
            graphs[view].edata["weight"] = weights
        # DGL cannot save a tensor without columns.
        graphs["topology"].ndata.update({name: rows for name, rows in self._tensors_of_roads().items() if rows.numel()})
        return graphs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `arrays` as `.npz`, the argument of `HeteroData.from_dict` as `.pt`, or the DGL graphs as `.dgl`."""
        out = files.absolute(os.fspath(path))
        ending = ending_of(out, VIEW_ENDINGS)
        with files.writing(out) as local:
            if ending == ".npz":
                with local.open("wb") as file:
                    np.savez(file, allow_pickle=False, **self.arrays(), **{ABOUT_KEY: np.array(json.dumps(self.about))})
            elif ending == ".pt":
                import torch

                torch.save(self._pyg_mapping(), local)
            else:
                import torch

                graphs = self.to_dgl()
                positions = {view: torch.tensor([position]) for position, view in enumerate(graphs)}
                import_dgl().save_graphs(str(local), list(graphs.values()), positions)


def city_views(city: EmbeddedCity) -> Views:
    """Read the views that a run was made from. What `--without` withheld from it stays out, so that no label leaks."""
    store = city.store
    inputs = city.trained.city_inputs("none")
    computed = city.trained.earlier(INPUTS)
    withheld = computed.withheld if computed else []
    if withheld:
        log.info("The views lack what --without withholds, and the similarity graph if that was built from any of it")
    if not computed:
        log.info("The run's recipe reads only X and C, so its views have no further inputs")
    features = inputs.features.whole(store)
    attributes, photo_vectors = np.hsplit(features, [len(inputs.vocabulary)])
    # X has the length as its logarithm, and each other attribute as one column for each value.
    stems = ["length_m" if name == "log_length" else name.partition("=")[0] for name in inputs.vocabulary]
    withheld_stems = {name.partition("=")[0] for name in withheld}
    kept = [place for place, stem in enumerate(stems) if not {"attributes", f"attributes.{stem}"} & withheld_stems]
    has_photos = np.zeros(len(features), dtype=bool)
    if inputs.features.pooled:
        has_photos[city.pooled("photos")[0]] = True
    parts = [part for part in inputs.columns if not part.is_photos]
    by_part = [
        np.vstack([part.read(store, shard, inputs.roads[shard].rows) for shard in inputs.shards]) for part in parts
    ]
    return Views(
        road_ids=np.array(city.table["road_id"].to_pylist(), dtype=str),
        X=np.ascontiguousarray(attributes[:, kept]),
        attribute_names=[inputs.vocabulary[place] for place in kept],
        C=np.ascontiguousarray(photo_vectors),
        has_photos=has_photos,
        inputs=np.hstack([features[:, :0], *by_part], dtype=np.float32, casting="same_kind"),
        input_names=[name for part in parts for name in part.names],
        graphs={view: ShardedGraph(store, shards).whole() for view, shards in inputs.graphs.items()},
        about=about_run(store, city.trained),
    )
