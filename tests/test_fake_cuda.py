"""Runs the GPU code on fake CUDA tensors. Values, streams, nvJPEG, NCCL and FAISS are beyond them."""

import os

import pytest
import timm
import torch

from benchmarks.gpu import untrained_weights
from garner_ray.recipes import RECIPES
from garner_ray.recipes.loop import Trainer
from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.vision import gpu_decoding
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.weights import load_weights
from tests.fake_cuda import CUDA, META, OneDevice, fake_cuda

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
# CI installs the CUDA build, and must fail without it.
needs_cuda_build = pytest.mark.skipif(
    not (torch.version.cuda or os.environ.get("CI")), reason="needs torch's CUDA build, though no GPU"
)
GPUS = {"V100": ((7, 0), torch.float16), "A100": ((8, 0), torch.bfloat16)}


def step_on_fake_cuda(recipe, gpu, monkeypatch, plant=lambda model: None):
    """Takes a step, with gradients of 0 in place of the backward pass. Gives the loss and the autocast types seen."""
    capability, dtype = GPUS[gpu]
    seen = []
    with fake_cuda(capability):
        model, sampler = recipe.example(CUDA)
        plant(model)
        trainer = Trainer(model, steps=1, learning_rate=0.01, patience=9, device=CUDA, dtype=dtype)

        def backward(loss):
            seen.append(loss)
            for value in trainer._wrapped.parameters():
                value.grad = torch.zeros_like(value)

        monkeypatch.setattr(torch.Tensor, "backward", backward)
        model.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("cuda")))
        trainer.take_step(sampler(0, 0))
    return seen


@needs_cuda_build
@each_recipe
@pytest.mark.parametrize("gpu", GPUS)
def test_a_step_stays_on_the_gpu_in_mixed_precision_and_reads_nothing_back(recipe, gpu, monkeypatch):
    is_mixed, loss = step_on_fake_cuda(recipe, gpu, monkeypatch)
    assert (is_mixed, loss.device, loss.dtype, loss.shape) == (True, CUDA, torch.float32, ())


FAULTS = {
    "a tensor that was left on the CPU": (lambda loss: (loss + torch.ones(2)).sum(), "two different devices"),
    "a value that is read back": (lambda loss: loss * loss.item(), "_local_scalar_dense"),
}


@needs_cuda_build
@each_recipe
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(recipe, fault, monkeypatch):
    spoil, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        step_on_fake_cuda(
            recipe, "V100", monkeypatch, lambda model: model.register_forward_hook(lambda *a: spoil(a[2]))
        )


def paper_without_photos(device):
    from benchmarks.sampling import random_graphs

    graphs = random_graphs(50)
    return Garner(Shape(4, 0, 8, 8, 16)), SubgraphSampler(
        torch.empty(50, 4, device=device), graphs, graphs["topology"], 20, 0
    )


@pytest.mark.parametrize("example", [paper_without_photos, *(recipe.example for recipe in RECIPES)])
def test_the_gradients_stay_on_the_device(example, monkeypatch):
    autocast = torch.autocast
    # The meta device has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
    with OneDevice():
        model, sampler = example(META)
        model.to(META)(sampler(0, 0)).backward()
    assert {value.grad.device for value in model.parameters()} == {META}


def transformers_folder(folder):
    import transformers

    config = transformers.ViTConfig(
        image_size=32, patch_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["open_clip", "transformers", "test_vit", "test_resnet"])
def weights(request, tiny_clip, tmp_path_factory):
    if timm.is_model(request.param):
        return untrained_weights(request.param)
    return load_weights(
        str(tiny_clip) if request.param == "open_clip" else transformers_folder(tmp_path_factory.mktemp("vit"))
    )


def decoded_and_encoded(weights, precision, monkeypatch):
    def nvjpeg(files, mode, device):
        return [
            torch.empty((3, 300 + 100 * number, 400), dtype=torch.uint8, device=device) for number in range(len(files))
        ]

    monkeypatch.setattr(gpu_decoding, "decode_jpeg", nvjpeg)
    with fake_cuda():
        encoder = Encoder(weights, use_gpu=True, precision=precision)
        pixels, failed = gpu_decoding.decode_jpegs([b"jpeg"] * 3, encoder.framing, encoder.device)
        (batch,) = encoder._batches(pixels)
        return pixels, failed, encoder._forward(encoder.model, batch)


@needs_cuda_build
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_photos_are_resized_and_encoded_on_the_gpu(weights, precision, dtype, monkeypatch):
    pixels, failed, vectors = decoded_and_encoded(weights, precision, monkeypatch)
    size = weights.framing.size
    assert (failed, pixels.device, pixels.dtype, pixels.shape) == ({}, CUDA, torch.uint8, (3, size, size, 3))
    assert (vectors.device, vectors.dtype, len(vectors)) == (CUDA, dtype, 3)


@needs_cuda_build
def test_an_encoder_that_is_left_on_the_cpu_is_caught(weights, monkeypatch):
    monkeypatch.setattr("garner_ray.vision.encoders.convert", lambda model, *_: model)
    with pytest.raises(RuntimeError, match="device"):
        decoded_and_encoded(weights, "fp32", monkeypatch)
