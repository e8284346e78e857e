"""What a run of the pipeline reports about each stage."""

from dataclasses import dataclass

from garner_ray.stages.declaration import AnyStage
from garner_ray.store.manifest import Manifest


@dataclass(frozen=True)
class Outcome:
    """A stage's result after a run, and whether that run made it or found it stored."""

    manifest: Manifest
    ran: bool
    missing: tuple[str, ...] = ()
    """The paths of sources that are gone, so that the stored result could not be compared with them."""


Outcomes = dict[AnyStage, Outcome]
