"""Encodes the photos that have no vector yet: on Ray's workers, or in this process on one machine with no GPU."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from garner_ray.geo.cells import ROAD_RESOLUTION
from garner_ray.printing import Progress
from garner_ray.runtime.capacity import Capacity, Workers
from garner_ray.runtime.cluster import Cluster, map_parts
from garner_ray.stages.images import PAPER_ENCODER, ImageSettings, parts
from garner_ray.stages.images.batches import BATCH_SCHEMA
from garner_ray.stages.images.ledger import pack_loose
from garner_ray.stages.images.steps import EncoderStep, decode_item, new_encoder, split_pack, store_item
from garner_ray.stages.images.tuning import BATCH_PHOTOS, Tuning, tune
from garner_ray.stages.images.waits import Waits
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine, fingerprint
from garner_ray.store.receipts import Tasks

if TYPE_CHECKING:
    from garner_ray.stages.images.streaming import EncodingOnRay
    from garner_ray.vision.encoders import Encoder

log = logging.getLogger(__name__)

# It takes 160 GFLOP a photo, DINOv2-small 12 and ResNet-18 3.6, and a core does about 50 a second.
_PAPER_CORE_SECONDS = 3.2


class _EncodingHere:
    def __init__(self, stage: StageStore, settings: ImageSettings, capacity: Capacity) -> None:
        from garner_ray.vision.weights import load_weights

        self._stage, self._settings, self._weights = stage, settings, load_weights(settings.encoder)
        self.workers = capacity.encoders(1)

    def tune(self, plan: StoredFile) -> Tuning:
        from garner_ray.devices import borrowing_torch

        with borrowing_torch(self.workers.threads):
            return tune(self._encoder(Tuning()), self._stage.city.read_table(plan), self.workers.threads)

    def _encoder(self, tuning: Tuning) -> "Encoder":
        return new_encoder(self._weights, self.workers, self._settings.batch_size, tuning)

    def stored_batches(self, packs: dict[str, StoredFile], tuning: Tuning, run: str) -> Iterator[dict[str, Any]]:
        from garner_ray.devices import borrowing_torch

        decode = partial(decode_item, framing=self._weights.framing, tuning=tuning)
        ahead = max(1, self.workers.threads // 2)
        with borrowing_torch(self.workers.threads), ThreadPoolExecutor(ahead) as decoders:
            encode = EncoderStep(partial(self._encoder, tuning))
            for pack, plan in packs.items():
                whole = pa.Table.from_pylist([{"pack": pack, "plan": plan.model_dump()}])
                items = split_pack(whole, self._stage.city, self._settings.shard_photos or BATCH_PHOTOS)
                decoding = deque(decoders.submit(decode, item) for item in islice(items, ahead))
                while decoding:
                    decoding.extend(decoders.submit(decode, item) for item in islice(items, 1))
                    yield from store_item(encode(decoding.popleft().result()), self._stage).to_pylist()
                pack_loose(self._stage, pack, run)


def _plan_packs(stage: StageStore, area: int, *, sent: list[StoredFile], pack_photos: int) -> Receipt:
    packs = parts.resized([parts.receive_area(stage, sent, area).select(list(BATCH_SCHEMA))], pack_photos)
    return Receipt(tables={"packs": [stage.scratch.write_table("pack", photos) for photos in packs]})


def _warn_if_slow(encoder: str, photos: int, workers: Workers) -> None:
    """Before its weights are downloaded."""
    if encoder == PAPER_ENCODER and not workers.gpus:
        hours = photos * _PAPER_CORE_SECONDS / (workers.count * workers.threads) / 3600
        took = f"{hours / 24:,.1f} days" if hours > 48 else f"{hours:.1f} hours"
        log.warning(
            f"There is no GPU, so {encoder} will take about {took} for {photos:,} photos. --encoder "
            "facebook/dinov2-small is 13 times as quick, and --encoder timm/resnet18.a1_in1k 45 times."
        )


def encode_photos(
    tasks: Tasks,
    pending: list[StoredFile],
    settings: ImageSettings,
    cluster: Cluster,
    waits: Waits,
    *,
    group: str,
    run: str,
) -> None:
    """Encodes the `pending` photos into packs of neighbours, and adds the encoders' times to `waits`."""
    stage, size, total = tasks.stage, settings.shard_photos or BATCH_PHOTOS, sum(file.rows for file in pending)
    _warn_if_slow(settings.encoder, total, cluster.capacity.encoders(settings.encoders, 1))
    sent, areas = parts.split_by_place(tasks, pending, ROAD_RESOLUTION)
    pack_photos = max(1, parts.PACK_PHOTOS // size) * size
    plans = combine(map_parts(tasks, "planning packs", _plan_packs, areas, sent=sent, pack_photos=pack_photos))
    packs = {f"{group}/{fingerprint(plan)}": plan for plan in plans.tables["packs"]}
    encoding: _EncodingHere | EncodingOnRay
    # One machine gets one encoder however many photos there are, and Ray would only take cores from it.
    if cluster.may_work_here and settings.encoders in (None, 1):
        encoding = _EncodingHere(stage, settings, cluster.capacity)
    else:
        cluster.start_ray()
        from garner_ray.stages.images import streaming

        batches = sum(-(-plan.rows // size) for plan in packs.values())
        encoding = streaming.EncodingOnRay(stage, settings, cluster.capacity, batches)
    log.info(f"Encoding {total:,} photos with {settings.encoder} on {encoding.workers}")
    with cluster.using(encoding.workers, sources=[settings.source or ""], at_least=1):
        tuning, overflows = encoding.tune(max(packs.values(), key=lambda plan: plan.rows)), 0
        log.info(str(tuning))
        with Progress("encoding", total, "photos") as progress:
            for batch in encoding.stored_batches(packs, tuning, run):
                tasks.record(batch["node"])
                waits.add(batch)
                overflows += batch["overflows"]
                progress.advance(batch["count"])
    if overflows:
        log.warning(f"{overflows:,} pictures overflowed in {tuning.precision}, and were encoded in fp32")
