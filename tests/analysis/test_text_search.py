"""Text search with real weights, judged by what it finds."""

import numpy as np
import open_clip
import pytest
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from garner_ray import GarnerError, open_city
from garner_ray.vision.weights import TextEncoder
from tests.made_up import street_grid, write_csv

CLIP, SIGLIP = "ViT-B-32-quickgelu/openai", "google/siglip-base-patch16-224"
# Model-labelled, from a contact sheet, before any search ran.
LONDON = {
    "a wide path through a park": "wpEq3P8wHNg82UUaV_gbWQ",
    "a crowd of pedestrians": "62h95tlqRr8vYzEoRHbnQw",
    "a red double-decker bus": "70lnSSpgmijM4trhfG4Frg",
    "a street at night": "NKvS3OBzA8TDkPxJr2Ba4Q",
    "a red steel bridge": "iXg5Ow1iqAtE52QoJZOlOA",
    "a row of parked motorcycles": "UYEAmOVMjAdAUWmuG7J7Fw",
    "a cyclist in a yellow vest": "yqVhrxJZwxycjwcBEutPzw",
    "a white van": "Po0KgiHMReacQzRIPZbD7Q",
}
# Each colour and each shape is there twice, so a search must read both words.
DRAWINGS = [(colour, shape) for colour in ("red", "blue") for shape in ("circle", "triangle")]


def city_of(garner, folder, encoder, photos):
    """Each photo is at the middle of its own street, far from the others. Gives the street of each text."""
    streets = street_grid(5, spacing_m=500)
    streets.to_file(folder / "roads.gpkg")
    middles = [line.centroid for line in streets.geometry]
    rows = [{"path": path, "lon": at.x, "lat": at.y} for path, at in zip(photos.values(), middles, strict=False)]
    inputs = ["--roads", folder / "roads.gpkg", "--images", write_csv(folder / "photos.csv", rows)]
    garner("run", "--store", folder / "store", "--city", "town", *inputs, "--encoder", encoder, "--steps", 0)
    return dict(zip(photos, streets["name"], strict=False))


@pytest.mark.parametrize("encoder", [CLIP, SIGLIP])
@pytest.mark.slow
def test_a_text_finds_its_drawing(garner, encoder, tmp_path):
    photos = {f"a {colour} {shape}": tmp_path / f"{number}.png" for number, (colour, shape) in enumerate(DRAWINGS)}
    for (colour, shape), path in zip(DRAWINGS, photos.values(), strict=True):
        draw = ImageDraw.Draw(drawing := Image.new("RGB", (256, 256), "white"))
        if shape == "circle":
            draw.ellipse((40, 40, 216, 216), colour)
        else:
            draw.polygon([(128, 40), (40, 216), (216, 216)], colour)
        drawing.save(path)
    streets = city_of(garner, tmp_path, encoder, photos)
    city = open_city("town", tmp_path / "store")
    assert {text: city.search(text=text)["name"][0] for text in streets} == streets
    printed = garner("search", "--store", tmp_path / "store", "--text", "A Blue Circle")["results"]
    assert printed[0]["name"] == streets["a blue circle"]


@pytest.mark.parametrize("encoder", [CLIP, SIGLIP])
def test_a_text_finds_its_real_street(garner, data, encoder, tmp_path):
    photos = {text: data / f"london/photos/{image_id}.jpg" for text, image_id in LONDON.items()}
    streets = city_of(garner, tmp_path, encoder, photos)
    city = open_city("town", tmp_path / "store")
    assert {text: city.search(text=text)["name"][0] for text in streets} == streets


TEXTS = ["A narrow lane, with Trees", "far too long " * 50]


@torch.no_grad()
@pytest.mark.slow
def test_clip_reads_a_text_as_open_clip_does():
    architecture, weights = CLIP.split("/")
    right = open_clip.create_model(architecture, weights).eval().encode_text(open_clip.tokenize(TEXTS))
    np.testing.assert_allclose(np.concatenate(list(map(TextEncoder(CLIP).encode, TEXTS))), right, atol=1e-4)


@torch.no_grad()
@pytest.mark.slow
def test_siglip_reads_a_text_as_transformers_does():
    processor = transformers.AutoProcessor.from_pretrained(SIGLIP)
    tokens = processor(text=TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    right = transformers.AutoModel.from_pretrained(SIGLIP).get_text_features(**tokens).pooler_output
    np.testing.assert_allclose(np.concatenate(list(map(TextEncoder(SIGLIP).encode, TEXTS))), right, atol=1e-4)


def tiny_two_towers(folder, family, tokeniser):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = getattr(transformers, f"{family}Model")
    text = tower | {"vocab_size": len(tokeniser) if tokeniser else 100, "eos_token_id": 2}
    model = kind(kind.config_class(vision_config=tower | {"image_size": 32}, text_config=text)).eval()
    for part in filter(None, (model, tokeniser)):
        part.save_pretrained(folder)
    return model


def letters():
    """A tokenizer of single letters. As SigLIP2's does, it keeps their case."""
    words = ["<pad>", "<unk>", "<eos>", *"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"]
    model = tokenizers.models.BPE({word: number for number, word in enumerate(words)}, [], unk_token="<unk>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>")


@torch.no_grad()
def test_siglip2_reads_lower_case_padded_and_unmasked_as_in_training(tmp_path):
    model = tiny_two_towers(tmp_path, "Siglip", tokeniser := letters())
    as_typed, lower = tokeniser(
        ["A Lane", "a lane"], padding="max_length", max_length=64, return_tensors="pt"
    ).input_ids
    assert not torch.equal(as_typed, lower)
    right = model.get_text_features(lower[None]).pooler_output
    np.testing.assert_allclose(TextEncoder(str(tmp_path)).encode("A Lane"), right, atol=1e-5)


@torch.no_grad()
def test_transformers_clip_reads_a_text_as_its_library_does(tmp_path):
    model = tiny_two_towers(tmp_path, "CLIP", tokeniser := letters())
    right = model.get_text_features(**tokeniser(["A Lane"], return_tensors="pt")).pooler_output
    np.testing.assert_allclose(TextEncoder(str(tmp_path)).encode("A Lane"), right, atol=1e-5)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny_two_towers(tmp_path, "CLIP", None)
    with pytest.raises(GarnerError, match="has no tokenizer"):
        TextEncoder(str(tmp_path))
