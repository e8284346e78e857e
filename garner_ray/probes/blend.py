"""A blend of a ridge on the embedding, boosted trees on the inputs, and the labels of nearby roads."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import nnls

from garner_ray.arrays import Array
from garner_ray.probes.evidence import Evidence, neighbours
from garner_ray.probes.ridge import deal_folds, fit_probe
from garner_ray.probes.trees import boost, fit_trees, predict_with

MEAN, NEARBY, PLAIN_TREES = "the mean", "nearby labels", "trees on attributes and position"
EMBEDDING, INPUTS, TREES = "ridge on the embedding", "ridge on the inputs", "trees on the inputs"
TRANSFERRED = "the other city's labels"
CORRECTED = ", corrected by its errors nearby "
FOLDS = 5
# Rarer classes than these take the ridge's score in place of trees of their own.
CLASSES_WITH_TREES = 8
# The prior that the ridge and the trees weigh equally is as strong as this many labels.
_PRIOR_LABELS = 10


@dataclass(frozen=True)
class Guesses:
    members: dict[str, Array]
    """Each is `[roads, outputs]`."""
    hints: Array
    """`[roads, hints]`: what may foretell a large error."""
    gains: Counter[str] = field(default_factory=Counter)
    """How much the trees gained from each kind of column."""


def _scaled(known: Array, asked: Array) -> tuple[Array, Array]:
    """Inputs fit for a ridge: asinh compresses long tails, and the mean fills unknown values."""
    is_known = ~np.isnan(known)
    unit = (np.nansum(np.abs(known), axis=0) / (np.nan_to_num(known) != 0).sum(axis=0).clip(1)).clip(1e-9)
    mean = np.nansum(np.arcsinh(known / unit), axis=0) / is_known.sum(axis=0).clip(1)
    known, asked = (np.nan_to_num(np.arcsinh(part / unit) - mean).astype(np.float32) for part in (known, asked))
    return known, asked.clip(known.min(axis=0), known.max(axis=0))


def _for_ridges(known: Evidence, asked: Evidence) -> dict[str, tuple[Array, Array]]:
    both = {
        TRANSFERRED: (known.transferred, asked.transferred),
        INPUTS: _scaled(known.columns, asked.columns),
        EMBEDDING: (known.vectors, asked.vectors),
    }
    return {name: pair for name, pair in both.items() if pair[0].shape[1]}


def _nearby_labels(asked: Evidence, known: Evidence, targets: Array) -> tuple[Array, Array]:
    """`[roads, outputs, kinds]` of means, and `[roads, kinds]` of distances. Both are NaN where there is no label."""
    found = neighbours(asked, known)
    distances = np.column_stack([np.where(np.isinf(metres), np.nan, metres) for _, metres in found])
    return np.stack([weights @ targets for weights, _ in found], axis=2) + 0 * distances[:, None], distances


def _nearby_labels_within(known: Evidence, targets: Array, groups: Array) -> tuple[Array, Array]:
    """`_nearby_labels` of the labelled roads themselves, each without the labels of its own group."""
    folds = deal_folds(groups, FOLDS, np.random.default_rng(0))
    order = np.argsort(np.argsort(folds, kind="stable"))
    parts = [
        _nearby_labels(known.take(folds == fold), known.take(folds != fold), targets[folds != fold])
        for fold in np.unique(folds)
    ]
    means, distances = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
    return means, distances


def guess(
    asked: Evidence, known: Evidence, targets: Array, groups: Array, *, use_nearby: bool, penalties: dict[str, float]
) -> Guesses:
    """Every member's prediction, from the `known` roads alone."""
    members = {MEAN: np.tile(targets.mean(axis=0), (len(asked), 1))}
    residuals, ridge = {MEAN: targets - targets.mean(axis=0)}, members[MEAN]
    for name, (theirs, ours) in _for_ridges(known, asked).items():
        probe = fit_probe(theirs, targets, groups, penalties[name])
        residuals[name], members[name] = targets - probe(theirs), (ridge := probe(ours))

    kinds, hints = [name.partition(".")[0] for name in known.names], []
    seen = [(np.empty((len(part), targets.shape[1], 0)), np.empty((len(part), 0))) for part in (known, asked)]
    if use_nearby:
        found = neighbours(asked, known)
        for name in list(residuals)[1:]:
            for number, (weights, _) in enumerate(found):
                members[f"{name}{CORRECTED}{number}"] = members[name] + weights @ residuals[name]
        (on_way, way_m), (close_by, close_m), (around, _) = found[0], found[-2], found[-1]
        members[NEARBY] = np.where(np.isinf(way_m)[:, None], close_by @ targets, on_way @ targets)
        errors = np.abs([*residuals.values()][-1]).sum(axis=1)
        hints = [np.log1p(close_m), around @ errors, close_by @ errors]
        if len(np.unique(groups)) > 1:
            seen = [_nearby_labels_within(known, targets, groups), _nearby_labels(asked, known, targets)]
            kinds += [NEARBY] * 2 * len(found)

    members[TREES], gains = ridge.copy(), Counter[str]()
    for output in np.argsort(-targets.mean(axis=0))[:CLASSES_WITH_TREES] if kinds else ():
        theirs, ours = (
            np.hstack([part.columns, means[:, output], distances], dtype=np.float32, casting="same_kind")
            for part, (means, distances) in zip((known, asked), seen, strict=True)
        )
        trees = boost(theirs, targets[:, output])
        members[TREES][:, output] = predict_with(trees, ours)
        for kind, gain in zip(kinds, trees.feature_importance("gain"), strict=True):
            gains[kind] += gain
    hints.append(np.std([values for name, values in members.items() if name != MEAN] or [ridge], axis=0).sum(axis=1))
    return Guesses(members, np.column_stack(hints), gains)


def _plain_trees(asked: Evidence, known: Evidence, targets: Array, groups: Array) -> Array:
    """The rival that an analyst would try first: boosted trees on attributes and position."""
    theirs, ours = (part.of_kinds("attributes", "position").columns for part in (known, asked))
    predicted = np.tile(targets.mean(axis=0), (len(asked), 1))
    if theirs.shape[1]:
        outputs = np.argsort(-targets.mean(axis=0))[:CLASSES_WITH_TREES]
        predicted[:, outputs] = fit_trees(theirs, targets[:, outputs], groups)(ours)
    return predicted


def blend_weights(members: dict[str, Array], targets: Array) -> dict[str, float]:
    """The members' weights with the least squared error. They are not negative, and add up to 1."""
    errors = np.column_stack([(values - targets).ravel() for values in members.values()])
    errors /= max(np.sqrt((errors**2).mean(axis=0).min() * targets.shape[1]), 1e-9 * np.abs(errors).max(), 1e-30)
    usual = np.array([name in (EMBEDDING, TREES, TRANSFERRED) for name in members], dtype=float)
    prior = np.sqrt(_PRIOR_LABELS) * (np.eye(len(members)) - (usual / max(usual.sum(), 1))[:, None])
    # Scaling a solution scales every error alike, so a last row that asks for a sum of 1 only sets that scale.
    rows = np.vstack([errors, prior, np.full(len(members), np.sqrt(len(errors)))])
    weights = nnls(rows, np.append(np.zeros(len(rows) - 1), np.sqrt(len(errors))))[0]
    return dict(zip(members, weights / weights.sum(), strict=True))


def blended(members: dict[str, Array], weights: dict[str, float]) -> Array:
    return np.asarray(sum(weight * members[name] for name, weight in weights.items()))


def cross_blended(members: dict[str, Array], targets: Array, folds: Array) -> Array:
    """Each fold's blend, weighed on the other folds. Weights fitted to the labels that score them would flatter."""
    found = np.empty(targets.shape)
    for test in (folds == fold for fold in np.unique(folds)):
        rest = test if test.all() else ~test
        weights = blend_weights({name: values[rest] for name, values in members.items()}, targets[rest])
        found[test] = blended(members, weights)[test]
    return found


@dataclass(frozen=True)
class Trial:
    """The labelled roads, each predicted without its own group, and the asked ones, predicted from all."""

    known: Evidence
    unknown: Evidence
    held_out: Guesses
    folds: Array
    asked: Guesses


def cross_validate(asked: Evidence, known: Evidence, targets: Array, groups: Array, *, use_nearby: bool) -> Trial:
    folds = deal_folds(groups, FOLDS, np.random.default_rng(0))

    def held_out(fold: int) -> Guesses:
        rest = folds != fold
        arguments = known.take(~rest), known.take(rest), targets[rest], groups[rest]
        found = guess(*arguments, use_nearby=use_nearby, penalties=penalties)
        return Guesses(found.members | {PLAIN_TREES: _plain_trees(*arguments)}, found.hints)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Chosen once for all folds. One number, from so few, learns next to nothing of the held-out labels.
        ridges = _for_ridges(known, known)
        penalties = {name: fit_probe(ridges[name][0], targets, groups).penalty for name in ridges}
        final = pool.submit(guess, asked, known, targets, groups, use_nearby=use_nearby, penalties=penalties)
        parts = list(pool.map(held_out, np.unique(folds)))
    order = np.argsort(np.argsort(folds, kind="stable"))
    members = {name: np.concatenate([part.members[name] for part in parts])[order] for name in parts[0].members}
    hints = np.concatenate([part.hints for part in parts])[order]
    return Trial(known, asked, Guesses(members, hints), folds, final.result())
