from typing import Literal

from pydantic import Field

from garner_ray.section import Section


class FetchSettings(Section):
    source: Literal["panoramax", "mapillary"] | None = None
    """Where to download photos from (`--source`)."""
    spacing_m: float = Field(default=50, ge=0)
    """The least distance between two photos along a street (`--spacing-m`). 0 keeps all."""
    reach_m: float = Field(default=20, gt=0, le=200)
    """Photos further than this from every road are not downloaded."""
    requests_per_s: float | None = Field(default=None, gt=0)
    """10 for Panoramax and 100 for Mapillary unless set."""
