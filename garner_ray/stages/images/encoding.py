"""Encodes the photos that have no vector yet, as a stream: split a pack into batches, decode, encode and store."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Executor, Step
from garner_ray.execution.shuffle import Inbox
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import ROAD_RESOLUTION
from garner_ray.printing import Progress
from garner_ray.stages.images import BATCH_PHOTOS, CORE_S_FOR_A_PHOTO, IMAGES, PAPER_ENCODER, ImageSettings, parts
from garner_ray.stages.images.batches import BATCH_SCHEMA
from garner_ray.stages.images.cache import pack_batches
from garner_ray.stages.images.steps import EncoderStep, decode_item, new_encoder, split_pack, store_item
from garner_ray.stages.images.throughput import Throughput
from garner_ray.stages.images.tuning import Tuning, tune
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine, fingerprint

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder
    from garner_ray.vision.weights import Weights

log = logging.getLogger(__name__)

# The steps that split and store mostly wait for the store, so they reserve almost no CPU.
_IO_WORKERS = Workers(count=1, cpus=0.01, threads=1)


@task("plan_packs", scratch=True)
def _plan_packs(stage: StageStore, area: Inbox, *, pack_photos: int) -> Receipt:
    packs = parts.rebatched([parts.receive_area(stage, area).select(list(BATCH_SCHEMA))], pack_photos)
    return Receipt(tables={"packs": [stage.scratch.write_table("pack", photos) for photos in packs]})


def _warn_if_slow(encoder: str, photos: int, workers: Workers) -> None:
    if encoder == PAPER_ENCODER and not workers.gpus:
        photo_s = CORE_S_FOR_A_PHOTO[encoder]
        hours = photos * photo_s / (workers.count * workers.threads) / 3600
        took = f"{hours / 24:,.1f} days" if hours > 48 else f"{hours:.1f} hours"
        quicker = [
            f"--encoder {name} is {photo_s / CORE_S_FOR_A_PHOTO[name]:.0f} times as quick"
            for name in ("facebook/dinov2-small", "timm/resnet18.a1_in1k")
        ]
        log.warning(
            f"There is no GPU, so {encoder} will take about {took} for {photos:,} photos. {', and '.join(quicker)}."
        )


def _load_weights(name: str) -> "Weights":
    from garner_ray.vision.weights import load_weights

    return load_weights(name)


def _tune(make: "Callable[[Tuning], Encoder]", threads: int, city: CityStore, cores: float, plan: StoredFile) -> Tuning:
    from garner_ray.devices import scoped_torch_state

    with scoped_torch_state(threads):
        return tune(make(Tuning()), city.read_table(plan), cores)


def encode_photos(
    executor: Executor, pending: list[StoredFile], settings: ImageSettings, timings: Throughput, *, group: str, run: str
) -> None:
    """Encode the `pending` photos into packs of nearby photos, and add the encoders' timings to `timings`."""
    stage = executor.stage
    capacity = executor.capacity
    size = settings.shard_photos or BATCH_PHOTOS
    total = parts.row_count(pending)
    _warn_if_slow(settings.encoder, total, capacity.encoders(settings.encoders, 1))
    areas = filter(None, parts.split_by_place(executor, pending, ROAD_RESOLUTION))
    pack_photos = max(1, parts.PACK_PHOTOS // size) * size
    plans = combine(executor.map("planning packs", _plan_packs, areas, pack_photos=pack_photos)).tables["packs"]
    encoders = IMAGES.workers_for(settings, total, capacity)
    decoders = capacity.decoders(encoders)

    # The weights load on a CPU, so that a wrong name or a slow download costs no GPU time.
    weights = executor.broadcast(partial(_load_weights, settings.encoder), key=group)
    (framing,) = executor.call("loading the encoder", lambda loaded: loaded().framing, [weights])
    log.info(f"Encoding {total:,} photos with {settings.encoder} on {encoders}")
    make_encoder = partial(new_encoder, weights, encoders, settings.batch_size)
    trial = partial(_tune, make_encoder, encoders.threads, stage.city, decoders.count / encoders.count)
    (tuning,) = executor.call("trying the encoder", trial, [max(plans, key=lambda plan: plan.rows)], workers=encoders)
    log.info(str(tuning))

    size = settings.shard_photos or tuning.batch_photos(encoders.count)
    overflows = 0
    steps = [
        Step(split_pack, (stage.city, size), _IO_WORKERS),
        Step(decode_item, (framing, tuning), decoders),
        Step(EncoderStep, (partial(make_encoder, tuning),), encoders),
        Step(store_item, (stage,), replace(_IO_WORKERS, count=-(-encoders.count // 2))),
    ]
    packs = [{"pack": f"{group}/{fingerprint(plan)}", "plan": plan.model_dump()} for plan in plans]
    with Progress("encoding", total, "photos") as progress:
        for batch in executor.stream(packs, steps, item_bytes=size * 3 * framing.size**2):
            timings.add(batch)
            overflows += batch["overflows"]
            progress.advance(batch["count"])
    if overflows:
        log.warning(f"{overflows:,} pictures overflowed in {tuning.precision}, and were encoded in fp32")
    pack_batches(executor, run)
