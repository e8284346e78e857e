"""How well the photos cover the roads."""

import logging

from garner_ray.store.manifest import Receipt

log = logging.getLogger(__name__)

# A rule of thumb: below it, most roads are too many links from any photo to receive something of it.
LEAST_USEFUL_SHARE = 0.05


def report_coverage(roads: Receipt, graphs: Receipt) -> None:
    if "roads_with_photos" not in graphs.counts:
        return
    covered, total = graphs.counts["roads_with_photos"], roads.counts["roads"]
    unmatched = graphs.counts.get("photos_unmatched", 0)
    log.info(
        f"{covered:,} of {total:,} roads have photos ({covered / total:.1%}); {unmatched:,} photos matched no road"
    )
    if covered < LEAST_USEFUL_SHARE * total:
        log.warning(
            f"Warning: with under {LEAST_USEFUL_SHARE:.0%} of the roads covered, the photos are too few to help most "
            "roads. Add photos, narrow the city with --bbox, or use --no-images."
        )
