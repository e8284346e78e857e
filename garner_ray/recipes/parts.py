"""What the recipes share: the names of the views, the graph for spectral negatives, sampling and loading."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.recipes.declaration import BASIS_PREFIX

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy import sparse

TOPOLOGY = "topology"
DIFFUSION = "diffusion"
SIMILARITY = "similarity"
VIEWS = (TOPOLOGY, DIFFUSION, SIMILARITY)
HELD_OUT_ONE_CELL_IN = 20

Model = TypeVar("Model", bound=torch.nn.Module)


def _add_cycle(neighbours: Array, column: int, rng: np.random.Generator) -> None:
    """Fill two columns of `neighbours` with a random cycle through all roads that repeats no earlier edge."""
    cycle = rng.permutation(len(neighbours))
    while True:
        following = np.roll(cycle, -1)
        repeats = np.flatnonzero((neighbours[cycle, :column] == following[:, None]).any(axis=1))
        if not len(repeats):
            break
        for place, other in zip(repeats, rng.integers(len(cycle), size=len(repeats)), strict=True):
            cycle[[place, other]] = cycle[[other, place]]
    neighbours[cycle, column] = following
    neighbours[cycle, column + 1] = np.roll(cycle, 1)


def random_regular_graph(road_count: int, degree: int, seed: int) -> "sparse.csr_array":
    """Return a random undirected graph with `degree` (even) neighbours a road; if roads are too few, a complete one."""
    from scipy import sparse  # Imported late, since a machine that only checks its GPU may lack SciPy.

    degree = min(degree, road_count - 1)
    if road_count <= 16 * degree + 1:
        # On so few roads, random cycles repeat edges too often. NetworkX copes, but takes minutes on a large city.
        import networkx

        if 2 * degree >= road_count:  # A dense graph is quicker to draw as the complement of a sparse one.
            graph = networkx.complement(networkx.random_regular_graph(road_count - 1 - degree, road_count, seed))
        else:
            graph = networkx.random_regular_graph(degree, road_count, seed)
        return networkx.to_scipy_sparse_array(graph, nodelist=range(road_count), dtype=np.float32)
    rng = np.random.default_rng(seed)
    neighbours = np.empty((road_count, degree), dtype=np.int32)
    for column in range(0, degree, 2):
        _add_cycle(neighbours, column, rng)
    parts = (np.ones(neighbours.size, np.float32), np.sort(neighbours).ravel(), np.arange(road_count + 1) * degree)
    return sparse.csr_array(parts, shape=(road_count, road_count))


def is_held_out(cells: "pa.ChunkedArray") -> Array:
    """Return whether each road, given its H3 cell, is kept from training to validate on."""
    import pandas as pd  # Imported late, since a machine that only checks its GPU may lack pandas.

    return np.asarray(pd.util.hash_array(cells.to_numpy(zero_copy_only=False)) % HELD_OUT_ONE_CELL_IN == 0)


def step_rng(seed: int, step: int, rank: int) -> np.random.Generator:
    """Return the random generator for a worker's step. A resumed run thus draws what an unbroken one would."""
    return np.random.default_rng([seed, step, rank])


def with_prefix(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Return the tensors whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}


def load_weights(model: Model, tensors: dict[str, Array]) -> Model:
    """Load the weights among a model file's tensors into `model`, and return it in evaluation mode."""
    weights = {name: torch.tensor(values) for name, values in tensors.items() if not name.startswith(BASIS_PREFIX)}
    model.load_state_dict(weights)
    return model.eval()


def side_by_side(parts: list[Any]) -> Any:
    """Join the columns of NumPy matrices, or those of torch ones, which keep their gradients."""
    return torch.cat(parts, dim=1) if isinstance(parts[0], torch.Tensor) else np.hstack(parts)


class Constants(torch.nn.Module):
    """Named tensors that follow a module to its device, but are neither trained nor in its `state_dict`."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        super().__init__()
        # A buffer's name may have no dot.
        self._buffer_names = {name: f"tensor{number}" for number, name in enumerate(arrays)}
        for name, values in arrays.items():
            self.register_buffer(self._buffer_names[name], torch.from_numpy(values), persistent=False)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.get_buffer(self._buffer_names[name])

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return all the tensors, by name."""
        return {name: self[name] for name in self._buffer_names}

    def rows(self, numbers: torch.Tensor, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Return the given rows of each tensor."""
        return {name: values[numbers].to(dtype) for name, values in self.tensors().items()}
