import threading
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import sparse

from garner_ray.graphs.matrices import with_self_loops
from garner_ray.recipes.garner import GARNER
from garner_ray.recipes.loop import OptimiserSettings, RecipeModel, Trainer
from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import VIEWS, random_regular_graph
from garner_ray.stages.train.fit import RoundRobinSampler

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Scripted(RecipeModel):
    """A model whose loss is the batch itself. Each step lowers its one weight by the learning rate."""

    def __init__(self, weight_decay=0, **scales):
        super().__init__()
        self.settings = OptimiserSettings(weight_decay=weight_decay, learning_rate_scales=scales)
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def optimiser_settings(self):
        return self.settings

    def forward(self, loss):
        return loss + self.weight - self.weight.detach()


@pytest.mark.parametrize(("settings", "weight"), [({}, -2), ({"weight": 0.25}, -0.5), ({"weight_decay": 0.5}, -1.5)])
def test_the_optimiser_follows_the_models_settings(settings, weight):
    trainer = Trainer(model := Scripted(**settings), steps=2, learning_rate=1, patience=9, device=CPU)
    list(trainer.run(lambda step, rank: torch.tensor(1.0)))
    assert model.weight.item() == pytest.approx(weight)


def test_misspelt_or_missing_optimiser_settings_fail_before_the_first_step():
    class Misspelt(RecipeModel):
        def optimizer_settings(self):
            return OptimiserSettings(weight_decay=1, learning_rate_scales={})

    with pytest.raises(TypeError, match="optimiser_settings"):
        Misspelt()
    with pytest.raises(TypeError, match="learning_rate_scales"):
        OptimiserSettings(weight_decay=1)
    with pytest.raises(ValueError, match=r"\['wieght'\], which Scripted lacks"):
        Trainer(Scripted(wieght=0.5), steps=1, learning_rate=1, patience=1, device=CPU)


def test_a_sampler_must_declare_its_held_out_batches():
    declared = [SimpleNamespace(held_out=batches) for batches in (["a"], (), ["b"])]
    assert RoundRobinSampler(declared, [0, 1, 2]).held_out == ["a", "b"]
    with pytest.raises(AttributeError, match="held_out"):
        _ = RoundRobinSampler([*declared, SimpleNamespace(heldout=["c"])], [0]).held_out


def test_early_stopping_keeps_the_weights_that_gave_the_lowest_loss():
    losses = [5, 4, 3, 3.5, 3, 4, 1, *[1] * 50]
    trainer = Trainer(Scripted(), steps=50, learning_rate=1, patience=3, device=CPU)
    list(trainer.run(lambda step, rank: torch.tensor(losses[step])))
    assert trainer.losses() == losses[:6]
    assert trainer.best_weights()["weight"].item() == pytest.approx(-2)
    assert trainer.step < 50


def test_held_out_roads_choose_the_weights_and_not_a_lucky_batch():
    class Overfitting(Scripted):
        """A model whose held-out loss is lowest after 100 steps."""

        def forward(self, loss):
            return (self.weight + 100) ** 2 if loss is None else super().forward(loss)

    trainer = Trainer(Overfitting(), steps=1000, learning_rate=1, patience=120, device=CPU, held_out=[None])
    list(trainer.run(lambda step, rank: torch.tensor(-1.0 * (step == 7))))
    assert trainer.best_weights()["weight"].item() == pytest.approx(-100, abs=0.01)
    assert (trainer.best()[0], trainer.step) == (100, 230)


def small_run(device=CPU, dtype=None, seed=0):
    rng = np.random.default_rng(0)
    graphs = {view: with_self_loops(sparse.csr_array(np.float32(rng.random((80, 80)) < 0.1))) for view in VIEWS}
    features = torch.tensor(rng.normal(size=(80, 12)), dtype=torch.float32, device=device)
    sampler = SubgraphSampler(features, graphs, with_self_loops(random_regular_graph(80, 22, 0)), 60, seed)
    torch.manual_seed(0)
    model = Garner(Shape(4, 8, 8, 8, 16))
    return Trainer(model, steps=40, learning_rate=0.01, patience=99, device=device, dtype=dtype), sampler


def losses_of(trainer, sampler):
    list(trainer.run(sampler))
    return trainer.losses()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_restored_trainer_ends_where_an_undisturbed_one_does(dtype):
    whole, sampler = small_run(dtype=dtype)
    first, second = small_run(dtype=dtype)[0], small_run(dtype=dtype)[0]
    next(first.run(sampler))
    second.restore(safetensors.torch.load(safetensors.torch.save(first.state())))
    assert second.step == 10
    assert losses_of(second, sampler) == losses_of(whole, sampler)
    torch.testing.assert_close(second.best_weights(), whole.best_weights(), atol=0, rtol=0)


def test_drawing_ahead_changes_nothing_even_after_a_restore():
    whole, sampler = small_run()
    first, second = small_run()[0], small_run()[0]
    next(first.run(sampler, prefetch=True))
    second.restore(first.state())
    list(second.run(sampler, prefetch=True))
    assert second.losses() == losses_of(whole, sampler)
    torch.testing.assert_close(second.best_weights(), whole.best_weights(), atol=0, rtol=0)


def test_later_batches_are_drawn_during_a_step_and_none_beyond_the_last():
    drawn, last_is_drawn = [], threading.Event()

    def sampler(step, rank):
        drawn.append(step)
        if step == 4:
            last_is_drawn.set()
        return torch.tensor(5.0 - step)

    class Waiting(Scripted):
        def forward(self, loss):
            assert last_is_drawn.wait(60)
            return super().forward(loss)

    trainer = Trainer(Waiting(), steps=5, learning_rate=1, patience=9, device=CPU)
    list(trainer.run(sampler, prefetch=True))
    assert (trainer.losses(), sorted(drawn)) == ([5, 4, 3, 2, 1], [0, 1, 2, 3, 4])


def test_a_draw_that_fails_is_raised_at_its_own_step_and_leaves_no_thread():
    trainer = Trainer(Scripted(), steps=50, learning_rate=1, patience=99, device=CPU)
    with pytest.raises(ZeroDivisionError):
        list(trainer.run(lambda step, rank: torch.tensor(1 / (13 - step)), prefetch=True))
    assert trainer.step == 13
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sampler")]


def test_the_seed_decides_the_samples():
    assert losses_of(*small_run(seed=1)) == losses_of(*small_run(seed=1)) != losses_of(*small_run(seed=2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_follows_float32(device, dtype):
    expected = losses_of(*small_run())
    assert expected[-1] < 0.9 * expected[0]
    assert losses_of(*small_run(torch.device(device), dtype)) == pytest.approx(expected, abs=0.02)


@needs_gpu
def test_a_step_on_a_gpu_never_makes_the_host_wait():
    trainer, sampler = small_run(torch.device("cuda"))
    trainer.take_step(sampler(0, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.take_step(sampler(1, 0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == 2


def test_a_distributed_step_makes_one_all_reduce():
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    buckets, (_, sampler) = [], small_run()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model = Garner(Shape(4, 8))
        trainer = Trainer(model, steps=3, learning_rate=0.01, patience=9, device=CPU)
        trainer._module.register_comm_hook(
            None, lambda _, bucket: buckets.append(bucket.buffer().numel()) or noop_hook(_, bucket)
        )
        list(trainer.run(sampler))
    finally:
        torch.distributed.destroy_process_group()
    # Each step's one bucket holds every gradient, and the loss.
    assert buckets == [sum(value.numel() for value in model.parameters()) + 1] * 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_garner_in_mixed_precision_follows_float32(device, dtype):
    def losses(device, dtype):
        model, sampler = GARNER.example(torch.device(device))
        trainer = Trainer(model, steps=10, learning_rate=0.01, patience=99, device=torch.device(device), dtype=dtype)
        return losses_of(trainer, sampler)

    expected = losses("cpu", torch.float32)
    assert expected[-1] < expected[0] - 0.3
    assert losses(device, dtype) == pytest.approx(expected, abs=0.1)


def test_only_a_decaying_rate_depends_on_the_number_of_steps():
    for decays, weight in ((False, -4), (True, -3.5)):
        trainer = Trainer(model := Scripted(), steps=4, learning_rate=1, patience=9, device=CPU, decays=decays)
        list(trainer.run(lambda step, rank: torch.tensor(1.0)))
        assert model.weight.item() == pytest.approx(weight)
