"""Records a stage's result together with what it was made from."""

import socket
from collections.abc import Mapping
from functools import cache
from importlib import metadata

from garner_ray.pipeline.freshness import SourceIds, stored_inputs
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.store.manifest import Manifest, Receipt, checksum, fingerprint

_LIBRARIES = (
    "garner-ray", "ray", "torch", "faiss-cpu", "faiss-gpu", "open_clip_torch", "timm", "pyarrow", "numpy", "h3",
    "osmium", "pillow", "transformers",
)  # fmt: skip


@cache
def _library_versions() -> dict[str, str]:
    return {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}


def this_machine() -> str:
    """Return an id of this host, which does not give its name away to those who share the store."""
    return checksum(socket.gethostname().encode())[:8]


def new_manifest(
    stage: AnyStage, setup: Setup, source_ids: SourceIds, made: Receipt, earlier: Mapping[AnyStage, Manifest]
) -> Manifest:
    """Return the manifest of what a stage `made` from the `earlier` stages' results. `finished` adds its times."""
    inputs = stored_inputs(stage, setup) | source_ids
    needs = stage.needs(setup) if stage.keeps_earlier_tables else []
    return Manifest(
        **dict(made),
        stage=stage.name,
        version=stage.code_version(setup),
        inputs=inputs,
        sources=stage.sources(setup),
        fingerprint=fingerprint(inputs),
        finished_at="",
        seconds=0,
        tasks={},
        libraries=_library_versions(),
        uses={name: shards for need in needs if need in earlier for name, shards in earlier[need].tables.items()},
    )
