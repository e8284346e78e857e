"""The multiscale recipe: a contrastive loss between single roads, then smoothing over several ranges."""

from garner_ray.recipes.declaration import Method, Recipe


def _load() -> Method:
    from garner_ray.recipes.multiscale import method

    return method


MULTISCALE = Recipe("multiscale", _load, defaults={"steps": 300, "sample_size": 512})
