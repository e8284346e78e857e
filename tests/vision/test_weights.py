"""Tests loading encoders, mostly on tiny untrained models whose expected vectors come from `transformers` itself."""

import copy
import io

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from ray import cloudpickle

from garner_ray.errors import GarnerError
from garner_ray.vision.pictures import decode
from garner_ray.vision.weights import load_weights, vectors_have_changed
from tests.made_up import picture

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = TOWER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
STAGES = {"hidden_sizes": [8, 12], "depths": [1, 1]}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2]}
SEGFORMER = PYRAMID | {"num_attention_heads": [1, 1], "mlp_ratios": [1, 1], "sr_ratios": [2, 1]}
CONVNEXT = STAGES | {"num_stages": 2}
TWO_TOWERS = {"vision_config": VIT, "text_config": TOWER}
SQUASH = ("ViT", {"size": {"height": 32, "width": 32}})
CROP = ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}})


def states(model, pixels):
    return model.base_model(pixels).last_hidden_state


def pooled(model, pixels):
    return model.base_model(pixels).pooler_output.flatten(1)


def class_token(model, pixels):
    return states(model, pixels)[:, 0]


def token_mean(model, pixels):
    return states(model, pixels).mean(1)


def map_mean(model, pixels):
    return states(model, pixels).mean((2, 3))


def shared_with_text(model, pixels):
    return model.get_image_features(pixels).pooler_output


def unmasked(model, pixels):
    model.config.mask_ratio = 0.0
    return class_token(model, pixels)


# For each family: its class, settings, processor and expected vector, and whether earlier releases gave another.
FAMILIES = {
    "vit": ("ViTModel", VIT, SQUASH, pooled, False),
    "vit classifier": ("ViTForImageClassification", VIT, SQUASH, class_token, False),
    "deit": ("DeiTForImageClassificationWithTeacher", VIT, SQUASH, class_token, False),
    "dinov2": ("Dinov2Model", VIT, CROP, class_token, False),
    "registers": ("Dinov2WithRegistersModel", VIT | {"num_register_tokens": 8}, CROP, class_token, False),
    "dinov3": (
        "DINOv3ViTModel",
        VIT | {"num_register_tokens": 4},
        ("DINOv3ViT", SQUASH[1]),
        lambda model, x: model(x).last_hidden_state[:, 0],
        False,
    ),
    "clip": ("CLIPModel", TWO_TOWERS, CROP, shared_with_text, False),
    "siglip": ("SiglipModel", TWO_TOWERS, ("Siglip", SQUASH[1]), shared_with_text, False),
    "clip's tower": ("CLIPVisionModelWithProjection", VIT, CROP, lambda model, x: model(x).image_embeds, True),
    "masked autoencoder": ("ViTMAEForPreTraining", VIT | {"decoder_num_hidden_layers": 1}, SQUASH, unmasked, True),
    "msn": ("ViTMSNModel", VIT, SQUASH, class_token, False),
    "no class token": ("IJepaModel", VIT, SQUASH, token_mean, True),
    "beit": ("BeitForImageClassification", VIT, SQUASH, pooled, False),
    "beit, no pooler": ("BeitForMaskedImageModeling", VIT, SQUASH, lambda *a: states(*a)[:, 1:].mean(1), True),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
        SQUASH,
        token_mean,
        False,
    ),
    "feature map": ("SegformerForSemanticSegmentation", SEGFORMER, ("Segformer", SQUASH[1]), map_mean, True),
    "as many channels as rows": ("SegformerModel", SEGFORMER | {"hidden_sizes": [8, 4]}, SQUASH, map_mean, True),
    "poolformer": (
        "PoolFormerForImageClassification",
        PYRAMID | {"padding": [2, 1]},
        ("PoolFormer", {"size": {"height": 32, "width": 32}, "crop_size": 32, "crop_pct": 0.8}),
        map_mean,
        True,
    ),
    "class token beside a map": (
        "CvtForImageClassification",
        {"embed_dim": [8, 8, 12], "num_heads": [1, 1, 1], "depth": [1, 2, 3], "initializer_range": 0.2},
        SQUASH,
        lambda model, x: model.cvt(x).cls_token_value[:, 0],
        True,
    ),
    "convnext": ("ConvNextModel", CONVNEXT, ("ConvNext", {"size": {"shortest_edge": 224}}), pooled, False),
    "convnext squashes": ("ConvNextModel", CONVNEXT, ("ConvNext", {"size": {"shortest_edge": 384}}), pooled, True),
    "levit's margin": ("ResNetModel", STAGES, ("Levit", {}), pooled, True),
    "blue first": ("ResNetModel", STAGES, ("MobileViT", {"size": 72, "crop_size": 64}), pooled, True),
    "normalised twice": ("ResNetModel", STAGES, ("EfficientNet", SQUASH[1]), pooled, True),
    "not rescaled": ("ResNetModel", STAGES, ("ViT", SQUASH[1] | {"do_rescale": False}), pooled, True),
}


def save(folder, kind, settings, processor):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).eval()
    processor = getattr(transformers, f"{processor[0]}ImageProcessor")(**processor[1])
    for part in (model, processor):
        part.save_pretrained(folder)
    return model, processor


def normalised(weights, images):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    pixels = np.concatenate([decode(file.getvalue(), weights.framing) for file in files])
    return torch.tensor((pixels / 255 - weights.mean) / weights.std).float().permute(0, 3, 1, 2)


def relative_error(found, right):
    assert found.shape == right.shape
    return float(((found - right).norm(dim=1) / right.norm(dim=1)).max())


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
@pytest.mark.quick(5)
def test_each_family_gives_the_vector_of_the_whole_picture(family, tmp_path):
    *how, right, has_changed = FAMILIES[family]
    model, processor = save(tmp_path, *how)
    # With these shapes, `transformers` and torchvision round the margins of the crop alike.
    images = [picture(0, (300, 300)), picture(1, (500, 400)), picture(2, (400, 500))]
    weights = load_weights(str(tmp_path))
    pixels = normalised(weights, images)
    vectors = weights.model(pixels)
    assert relative_error(vectors, right(model, processor(images, return_tensors="pt").pixel_values)) < 0.01
    assert torch.equal(weights.model(pixels), vectors)
    assert vectors_have_changed(str(tmp_path)) == has_changed

    sent = cloudpickle.loads(cloudpickle.dumps(weights)).model
    assert torch.equal(sent(pixels), vectors)
    for dtype in (torch.float16, torch.bfloat16):
        halved = copy.deepcopy(sent).to(dtype)(pixels.to(dtype))
        assert relative_error(halved.float(), vectors) < 0.1


def test_the_checks_leave_nothing_cached_in_float32(tmp_path):
    save(tmp_path, "LevitModel", {"depths": [1, 1, 1]}, ("Levit", {}))
    halved = load_weights(str(tmp_path)).model.to(torch.bfloat16)
    assert halved(torch.ones(1, 3, 224, 224, dtype=torch.bfloat16)).shape == (1, 384)


def test_a_crop_that_is_rounded_otherwise_is_accepted(tmp_path):
    save(tmp_path, "ViTModel", VIT, ("CLIP", CROP[1] | {"size": {"shortest_edge": 35}}))
    framing = load_weights(str(tmp_path)).framing
    assert (framing.size, framing.scaled, framing.squash) == (32, 35, False)


def changing_output(monkeypatch, change):
    """Simulate an unknown family of models, by applying `change` to the tokens that I-JEPA outputs."""
    forward = transformers.IJepaModel.forward

    def changed(self, *arguments, **options):
        output = forward(self, *arguments, **options)
        output.last_hidden_state = change(output.last_hidden_state)
        return output

    monkeypatch.setattr(transformers.IJepaModel, "forward", changed)


@torch.no_grad()
def test_a_map_with_its_channels_last_is_averaged_over_the_picture(tmp_path, monkeypatch):
    model, _ = save(tmp_path, "IJepaModel", VIT, SQUASH)
    right = token_mean(model, pixels := torch.randn(2, 3, 32, 32))
    changing_output(monkeypatch, lambda tokens: tokens.unflatten(1, (4, 4)))
    assert relative_error(load_weights(str(tmp_path)).model(pixels), right) < 1e-5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tokens: tokens + torch.randn_like(tokens), "different vectors for the same picture"),
        (lambda tokens: tokens - tokens.mean(0) / 2, "different vectors for the same picture"),
        (lambda tokens: tokens / 0, "not finite"),
        (lambda tokens: tokens[:, 1:], "gives 15 tokens"),
        (lambda tokens: tokens.unflatten(1, (2, 8)), r"feature map of \[2, 8, 16\]"),
        (lambda tokens: tokens[:, None, None], "no vector, tokens or feature map"),
    ],
)
def test_an_output_that_is_not_understood_is_refused(change, cause, tmp_path, monkeypatch):
    save(tmp_path, "IJepaModel", VIT, SQUASH)
    changing_output(monkeypatch, change)
    with pytest.raises(GarnerError, match=f"{cause}.*Choose another --encoder"):
        load_weights(str(tmp_path))


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (("ViT", {"size": {"height": 32, "width": 48}}), "oblong pictures"),
        (("CLIP", CROP[1] | {"do_center_crop": False}), "oblong pictures"),
        (("CLIP", CROP[1] | {"do_resize": False}), "something other than scale"),
        (("Sam", {"size": {"longest_edge": 32}, "pad_size": {"height": 32, "width": 32}}), "such as padding"),
        (("Siglip2", {}), "patches, tiles or frames"),
        (("ViT", {"size": {"height": 48, "width": 48}}), "does not run on its own processor's pictures"),
    ],
)
def test_a_processor_that_is_not_understood_is_refused(processor, cause, tmp_path):
    save(tmp_path, "ViTModel", VIT, processor)
    with pytest.raises(GarnerError, match=f"{cause}.*Choose another --encoder"):
        load_weights(str(tmp_path))


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/siglip-base-patch16-224"])
@pytest.mark.slow
def test_real_models_give_the_vectors_that_stores_hold(name):
    assert not vectors_have_changed(name)


def test_a_common_family_is_known_to_be_unchanged_without_its_weights(tmp_path):
    save(tmp_path, *FAMILIES["dinov2"][:3])
    (tmp_path / "model.safetensors").unlink()
    assert not vectors_have_changed(str(tmp_path))


def test_the_vectors_of_an_unlisted_family_are_given_up_only_if_they_can_be_made_again(tmp_path):
    save(tmp_path, "RegNetModel", STAGES | {"groups_width": 4}, SQUASH)
    assert vectors_have_changed(str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(GarnerError, match="Cannot load the encoder"):
        vectors_have_changed(str(tmp_path))


def test_open_clip_and_timm_are_known_to_be_unchanged_without_loading(tmp_path):
    (tmp_path / "open_clip_config.json").write_text("not a model")
    for name in (str(tmp_path), "ViT-L-14-quickgelu/no-such-weights", "timm/no_such_model"):
        assert not vectors_have_changed(name)


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai"),
        ("vit_large_patch14_clip_336.openai", "vit_large_patch14_clip_quickgelu_336.openai"),
        ("vit_base_patch16_clip_224.metaclip_400m", "vit_base_patch16_clip_quickgelu_224.metaclip_400m"),
        ("vit_huge_patch14_clip_378", "vit_huge_patch14_clip_quickgelu_378.dfn5b"),
    ],
)
def test_timm_weights_never_run_with_another_activation(name, right):
    with pytest.raises(GarnerError, match=f"activation.*Use 'timm/{right}'"):
        load_weights(f"timm/{name}")
    assert right in timm.list_pretrained()


def test_timm_weights_that_it_cannot_run_rightly_are_sent_to_open_clip():
    with pytest.raises(GarnerError, match=r"activation.*Use 'ViT-B-16-quickgelu/dfn2b'"):
        load_weights("timm/vit_base_patch16_clip_224.dfn2b")
    assert ("ViT-B-16-quickgelu", "dfn2b") in open_clip.list_pretrained()
