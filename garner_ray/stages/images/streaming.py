"""The Ray Data pipeline that encodes: CPU tasks decode, one actor on each GPU encodes, and CPU tasks store."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import ray
import ray.data

from garner_ray.runtime.capacity import Capacity, Workers, running_machines
from garner_ray.runtime.data import configure_data, stream_rows
from garner_ray.runtime.tasks import start
from garner_ray.stages.images import ImageSettings
from garner_ray.stages.images.ledger import pack_loose
from garner_ray.stages.images.steps import EncoderStep, decode_item, new_encoder, split_pack, store_item
from garner_ray.stages.images.tuning import Tuning, tune
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import StoredFile
from garner_ray.vision.pictures import Framing

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder
    from garner_ray.vision.weights import Weights

# A V100 takes about a second for a batch, and a new node takes minutes to start.
_BATCHES_FOR_A_GPU = 32
# Ray Data keeps a record of every batch on the driver until its pipeline ends, so a large city takes several.
_PACKS_IN_A_PIPELINE = 512
# What the light steps reserve. They mostly wait for the store.
_LIGHT_CPUS = 0.01


def _load_weights(name: str) -> tuple["Weights", Framing]:
    from garner_ray.vision.weights import load_weights

    weights = load_weights(name)
    return weights, weights.framing


def _fetched_encoder(
    weights: "ray.ObjectRef[Weights]", workers: Workers, batch_size: int | None, tuning: Tuning
) -> "Encoder":
    return new_encoder(ray.get(weights), workers, batch_size, tuning)


def _tune(
    weights: "Weights", workers: Workers, batch_size: int | None, stage: StageStore, plan: StoredFile, cores: float
) -> Tuning:
    from garner_ray.devices import borrowing_torch

    with borrowing_torch(workers.threads):
        return tune(new_encoder(weights, workers, batch_size, Tuning()), stage.city.read_table(plan), cores)


class EncodingOnRay:
    def __init__(self, stage: StageStore, settings: ImageSettings, capacity: Capacity, batches: int) -> None:
        self._stage, self._settings, self._capacity = stage, settings, capacity
        # Before any GPU is paid for.
        self._weights, framing = cast(Any, start(_load_weights, settings.encoder, num_returns=2))
        self._framing = ray.get(framing)
        useful = max(sum(kind.gpus for kind in running_machines()), -(-batches // _BATCHES_FOR_A_GPU))
        workers = capacity.encoders(settings.encoders, useful_gpus=useful)
        self.workers = replace(workers, count=min(workers.count, batches))

    def tune(self, plan: StoredFile) -> Tuning:
        """On a worker like those that will encode."""
        workers, batch_size = self.workers, self._settings.batch_size
        cores = self._capacity.decoders_beside(workers) / workers.count
        arguments = (self._weights, workers, batch_size, self._stage, plan, cores)
        return ray.get(start(_tune, *arguments, num_cpus=workers.cpus, num_gpus=workers.gpus))

    def stored_batches(self, packs: dict[str, StoredFile], tuning: Tuning, run: str) -> Iterator[dict[str, Any]]:
        batch_photos = self._settings.shard_photos or tuning.batch_photos(self.workers.count)
        unstored = Counter({pack: -(-plan.rows // batch_photos) for pack, plan in packs.items()})
        listed, packing = list(packs.items()), []
        for first in range(0, len(packs), _PACKS_IN_A_PIPELINE):
            for batch in self._pipeline(dict(listed[first : first + _PACKS_IN_A_PIPELINE]), tuning, batch_photos):
                yield batch
                unstored[batch["pack"]] -= 1
                if not unstored[batch["pack"]]:
                    packing.append(start(pack_loose, self._stage, batch["pack"], run, num_cpus=_LIGHT_CPUS))
        ray.get(packing)

    def _pipeline(self, packs: dict[str, StoredFile], tuning: Tuning, batch_photos: int) -> Iterator[dict[str, Any]]:
        workers, capacity = self.workers, self._capacity
        cpus, decoders = capacity.cpus_beside(workers), capacity.decoders_beside(workers)
        # Room for every decoder and encoder to be busy. More would only queue up pixels, which are large.
        pixel_bytes = 2 * (2 * decoders + 4 * workers.count) * batch_photos * 3 * self._framing.size**2
        configure_data(cpus, workers.count * workers.gpus, max(pixel_bytes, 64 << 20))
        # So that each row is a block, and so a task, of its own.
        ray.data.DataContext.get_current().target_max_block_size = 1
        one_row: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        items = [{"pack": pack, "plan": plan.model_dump()} for pack, plan in packs.items()]
        return stream_rows(
            ray.data.from_items(items, override_num_blocks=len(items))
            .map_batches(
                split_pack,  # type: ignore[arg-type]  # Ray's types leave `fn_args` out.
                fn_args=[self._stage.city, batch_photos],
                compute=ray.data.TaskPoolStrategy(size=1),
                num_cpus=_LIGHT_CPUS,
                **one_row,
            )
            .map_batches(
                decode_item,  # type: ignore[arg-type]
                fn_args=[self._framing, tuning],
                compute=ray.data.TaskPoolStrategy(size=decoders),
                num_cpus=capacity.decoder_cpus(),
                **one_row,
            )
            .map_batches(
                EncoderStep,
                # Ray's object store fetches the weights once for each node.
                fn_constructor_args=[
                    partial(_fetched_encoder, self._weights, workers, self._settings.batch_size, tuning)
                ],
                # A pool that may shrink starts new actors when it grows again. This one works with those that have
                # come. Each actor receives a batch while it encodes another.
                compute=ray.data.ActorPoolStrategy(
                    size=workers.count, max_concurrent_calls_per_actor=2, max_tasks_in_flight_per_actor=3
                ),
                # The autoscaler plans a GPU node full of decoders first. If the encoders then lacked a CPU, it would
                # drop Ray Data's whole request, and no machine would come to decode.
                num_cpus=0 if workers.gpus else workers.cpus,
                num_gpus=workers.gpus,
                **one_row,
            )
            .map_batches(
                store_item,  # type: ignore[arg-type]
                fn_args=[self._stage],
                compute=ray.data.TaskPoolStrategy(size=-(-workers.count // 2)),
                num_cpus=_LIGHT_CPUS,
                **one_row,
            )
        )
