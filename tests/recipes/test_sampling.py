from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest
import torch
from scipy import sparse

from benchmarks.sampling import PlainSampler, random_graphs
from garner_ray.network.matrices import with_self_loops
from garner_ray.recipes.multiscale.model import ShardRows, ShardStream
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import random_regular_graph


# The sample sizes lie on both sides of where an index into the sample outgrows 8 and 16 bits.
@pytest.mark.parametrize(("roads", "size"), [(2, 9), (300, 128), (300, 129), (300, 257), (5000, 400), (70_000, 66_000)])
@pytest.mark.parametrize("ablation", ["none", "sns", "sns-aug"])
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

    def load(number):
        loaded.append(number)
        rows = np.full((5, 1), number, dtype=np.float32)
        return ShardRows({"own": rows, "topology": rows}, np.arange(5), sparse.eye_array(5, format="csr"))

    def draws(steps, threads):
        stream = ShardStream(load, np.full(1000, 5), None, 8, 0, torch.device("cpu"))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda step: stream.draw(step, 0, np.random.default_rng(step)).rows, steps))

    steps = [8, 10, 9, 11]
    together = draws(steps, 3)
    assert len(loaded) == len(set(loaded)) == 5
    torch.testing.assert_close(together, [draws([step], 1)[0] for step in steps], atol=0, rtol=0)
