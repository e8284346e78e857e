"""The `phrases` kind of input: how well each road's photos fit phrases such as `shops and restaurants`."""

import logging
import re

import numpy as np

from garner_ray.arrays import unit_rows, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.stages.declaration import Run
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.inputs.kinds.photos import weighted_photos
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.vision.phrases import SHIPPED_ENCODERS, STREET_PHRASES, phrase_directions, reads_text

log = logging.getLogger(__name__)


def column_name(phrase: str) -> str:
    """Return the name of a phrase's column: `Many trees` gives `many_trees`."""
    return re.sub(r"\W+", "_", phrase.casefold()).strip("_")


@task("encode_phrases")
def encode_phrases(stage: StageStore, phrases: list[str], *, encoder: str, encoder_id: str) -> Receipt:
    """Store each phrase's direction among the encoder's vectors. `encoder_id` is only for the task's key."""
    return Receipt(tables={"phrases": [stage.write_arrays("phrases", vectors=phrase_directions(encoder, phrases))]})


@task("score_phrases")
def score_phrases(
    stage: StageStore, shard: tuple[StoredFile, StoredFile], *, names: list[str], phrases: StoredFile
) -> Receipt:
    """Store each phrase's score: 100 times the cosine that the photos gain by it, or null for a road without any."""
    roads_file, pooled_file = shard
    pooled = stage.city.read_table(pooled_file, ["row", "embedding"])
    scores = np.full((roads_file.rows, len(names)), np.nan)
    if len(pooled):
        directions = stage.city.read_arrays(phrases)["vectors"]
        scores[pooled["row"].to_numpy()] = 100 * unit_rows(vector_matrix(pooled["embedding"])) @ directions.T
    return write_columns(stage, "phrases", label=dict(zip(names, scores.T, strict=True)))


def _text_encoder(run: Run, own: tuple[str, ...]) -> str | None:
    """Return the encoder that reads the phrases, or None if the city gets none. Raise if the user asked for some."""
    graphs = run.result(GRAPHS)
    name = graphs.encoder and IMAGES.loadable_encoder(run.settings, graphs.encoder, graphs.encoder_id)
    # Vectors from a table may have been made elsewhere, so only the user's own phrases are worth a download.
    if name and (name in SHIPPED_ENCODERS or ((own or IMAGES.sources(run)["encoder"]) and reads_text(name))):
        return name
    if own:
        cause = f"{graphs.encoder} cannot read text, or is not at hand" if graphs.encoder else "the city has no photos"
        raise GarnerError(f"--phrase needs photos from a CLIP encoder, such as {SHIPPED_ENCODERS[0]}, and {cause}.")
    if name and IMAGES.sources(run)["encoder"]:
        log.info(f"There are no phrases, since {name} cannot read text")
    return None


def compute(run: Run) -> Computed:
    """Return a column of scores for each phrase, or none if the city has no photos from a CLIP encoder."""
    settings = run.settings.of(INPUTS)
    graphs = run.result(GRAPHS)
    encoder = None if "photos" in settings.without else _text_encoder(run, settings.phrases)
    if not encoder:
        return Computed()
    phrases = {column_name(phrase): phrase for phrase in (*STREET_PHRASES, *settings.phrases)}
    shared = {"encoder": encoder, "encoder_id": graphs.encoder_id}
    encoded = run.executor.one("reading phrases", encode_phrases, [*phrases.values()], **shared).file("phrases")
    shards = zip(run.result(ROADS).roads, weighted_photos(run).tables["weighted"], strict=True)
    scored = run.executor.map("scoring phrases", score_phrases, shards, seconds=0.3, names=[*phrases], phrases=encoded)
    return Computed.of("phrases", scored)
