"""Writes an ensemble into a saved predictor, and reads it back. The file format has a record for each loss."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter

from garner_ray.analysis.predict.ensemble import Ensemble
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.loss import KnownLabels
from garner_ray.analysis.predict.members import MEAN, InputScale
from garner_ray.analysis.predict.poisson import PoissonLoss, RateProbe
from garner_ray.analysis.predict.squared import SquaredLoss
from garner_ray.probes.ridge import Probe
from garner_ray.probes.stored import StoredArray, StoredTrees


@dataclass(frozen=True, kw_only=True)
class _SquaredRecord:
    """The stored form of an ensemble for numbers or classes."""

    mean: StoredArray
    scale: InputScale
    ridges: dict[str, Probe]
    trees: dict[int, StoredTrees]
    labelled: RoadFeatures | None
    """None if nearby labels are not used. Then `targets` and `residuals` are empty."""
    targets: StoredArray
    residuals: dict[str, StoredArray]
    trees_read_nearby: bool
    loss: Literal["squared"] = "squared"

    @classmethod
    def of(cls, ensemble: Ensemble) -> Self:
        known = ensemble.known
        return cls(
            mean=ensemble.mean,
            scale=ensemble.scale,
            ridges=cast(dict[str, Probe], ensemble.ridges),
            trees=ensemble.trees,
            labelled=known.roads if known else None,
            targets=known.targets if known else np.empty((0, len(ensemble.mean))),
            residuals=known.fits if known else {},
            trees_read_nearby=ensemble.trees_read_nearby,
        )

    def ensemble(self) -> Ensemble:
        return Ensemble(
            loss=SquaredLoss(),
            mean=self.mean,
            scale=self.scale,
            ridges=dict(self.ridges),
            trees=self.trees,
            known=KnownLabels(self.labelled, self.targets, self.residuals) if self.labelled else None,
            trees_read_nearby=self.trees_read_nearby,
        )


@dataclass(frozen=True, kw_only=True)
class _PoissonRecord:
    """The stored form of an ensemble for counts. There is one output, so its arrays have no axis of outputs."""

    mean: float
    scale: InputScale
    ridges: dict[str, RateProbe]
    trees: dict[int, StoredTrees]
    labelled: RoadFeatures | None
    """None if nearby labels are not used. Then `counts` and `expected` are empty."""
    counts: StoredArray
    expected: dict[str, StoredArray]
    """The count that each ridge expects on each labelled road. That of the mean follows from the road's length."""
    loss: Literal["poisson"] = "poisson"

    @classmethod
    def of(cls, ensemble: Ensemble) -> Self:
        known = ensemble.known
        return cls(
            mean=float(ensemble.mean[0]),
            scale=ensemble.scale,
            ridges=cast(dict[str, RateProbe], ensemble.ridges),
            trees=ensemble.trees,
            labelled=known.roads if known else None,
            counts=known.targets[:, 0] if known else np.empty(0),
            expected={name: known.fits[name][:, 0] for name in ensemble.ridges} if known else {},
        )

    def ensemble(self) -> Ensemble:
        loss = PoissonLoss()
        known = None
        if self.labelled:
            fits = {MEAN: self.mean * loss.exposure(self.labelled)}
            fits |= {name: counts.reshape(-1, 1) for name, counts in self.expected.items()}
            known = KnownLabels(self.labelled, self.counts.reshape(-1, 1), fits)
        return Ensemble(
            loss=loss,
            mean=np.array([self.mean]),
            scale=self.scale,
            ridges=dict(self.ridges),
            trees=self.trees,
            known=known,
            trees_read_nearby=False,
        )


@cache
def _records() -> TypeAdapter[_SquaredRecord | _PoissonRecord]:
    return TypeAdapter(Annotated[_SquaredRecord | _PoissonRecord, Field(discriminator="loss")])


def _read(fields: Any) -> Ensemble:
    return _records().validate_python(fields).ensemble()


def _write(ensemble: Ensemble) -> Any:
    record = _PoissonRecord.of(ensemble) if isinstance(ensemble.loss, PoissonLoss) else _SquaredRecord.of(ensemble)
    return _records().dump_python(record, mode="json")


StoredEnsemble = Annotated[Ensemble, PlainValidator(_read), PlainSerializer(_write)]
