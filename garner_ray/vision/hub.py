"""Keeps a machine with no network from waiting for the model hub, whose client retries for a quarter of an hour."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from garner_ray.errors import GarnerError, first_line


@cache
def _answers(endpoint: str) -> bool:
    from garner_ray import web  # A machine that only checks its GPU may lack what this imports.

    return web.is_reachable(endpoint)


def is_cut_off(encoder: str) -> bool:
    """Whether the encoder is one of the hub's, and must come from this machine's cache."""
    from huggingface_hub import constants

    return not Path(encoder).is_dir() and (constants.HF_HUB_OFFLINE or not _answers(constants.ENDPOINT))


@contextmanager
def cache_if_cut_off(encoder: str) -> Iterator[None]:
    """Load from the cache alone within the block if the hub cannot be reached, and say how to fill the cache."""
    from huggingface_hub import constants

    if not is_cut_off(encoder):
        yield
        return
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    except GarnerError:
        raise
    except Exception as error:
        raise GarnerError(
            f"Cannot load the encoder {encoder!r}: the model hub is out of reach, and {constants.HF_HUB_CACHE} lacks "
            f"it ({first_line(error)[:80]}).\nOn a machine that has a network and shares that folder, such as a login "
            f"node, run: garner download --encoder {shlex.quote(encoder)}"
        ) from None
    finally:
        constants.HF_HUB_OFFLINE = was_offline
