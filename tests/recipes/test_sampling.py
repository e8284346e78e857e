from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest
import torch
from scipy import sparse

from benchmarks.sampling import PlainSampler, random_graphs
from garner_ray.graphs.matrices import with_self_loops
from garner_ray.recipes.garner.model import Shape
from garner_ray.recipes.garner.sampling import HELD_CHUNKS, RoadSampler
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import random_regular_graph


# The sample sizes lie on both sides of where an index into the sample outgrows 8 and 16 bits.
@pytest.mark.parametrize(("roads", "size"), [(2, 9), (300, 128), (300, 129), (300, 257), (5000, 400), (70_000, 66_000)])
@pytest.mark.parametrize("ablation", ["none", "sns", "sns-aug"])
@pytest.mark.quick(8)
def test_batches_equal_those_of_scipys_slicing_bit_for_bit(roads, size, ablation):
    graphs = random_graphs(roads)
    # Diffusion's rows may be empty.
    graphs["diffusion"] = sparse.diags_array(np.float32(np.arange(roads) % 3)).tocsr() @ graphs["diffusion"]
    if "aug" in ablation:
        del graphs["similarity"]
    negative = with_self_loops(random_regular_graph(roads, 22, 0)) if ablation == "none" else None
    city = (torch.arange(roads)[:, None].float(), graphs, negative, size, 7)
    ours, plain = SubgraphSampler(*city), PlainSampler(*city)
    for step, rank in (0, 0), (5, 1):
        torch.testing.assert_close(astuple(ours(step, rank)), astuple(plain(step, rank)), atol=0, rtol=0)


def test_draws_that_overtake_each_other_across_a_swap_read_no_shard_twice():
    loaded = []

    def read_chunk(number):
        loaded.append(number)
        rows = np.full((5, 1), number, dtype=np.float32)
        return {"topology": rows, "photos": rows, "weights": np.ones(5)}

    def draws(steps, threads):
        options = {
            "negative_graph": None,
            "has_photos": True,
            "sample_size": 8,
            "seed": 0,
            "device": torch.device("cpu"),
        }
        sampler = RoadSampler(Shape(1, 1, {"topology": 1}), read_chunk, chunk_roads=np.full(100_000, 5), **options)
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda step: sampler(step, 0).views, steps))

    steps = [6, 8, 7, 9]
    together = draws(steps, 3)
    assert len(loaded) == len(set(loaded)) == HELD_CHUNKS + 1
    torch.testing.assert_close(together, [draws([step], 1)[0] for step in steps], atol=0, rtol=0)
