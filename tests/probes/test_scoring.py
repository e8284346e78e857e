import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import metrics as reference
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from garner_ray.probes import scoring as metrics
from garner_ray.probes.ridge import PENALTIES, fit_probe, group_folds
from garner_ray.probes.scoring import (
    LabelTask,
    Photos,
    RetrievalTask,
    cross_val_predict,
    road_districts,
    spatial_folds,
)
from tests.made_up import table_of


@given(st.integers(2, 5), st.integers(0, 999))
def test_classification_metrics_equal_scikit_learns(classes, seed):
    rng = np.random.default_rng(seed)
    truth = np.concatenate([np.arange(classes), rng.integers(classes, size=30)])
    scores = rng.integers(6, size=(len(truth), classes)) + 2.0 * np.eye(classes)[truth]
    expected = {
        "micro_f1": reference.f1_score(truth, scores.argmax(1), average="micro"),
        "macro_f1": reference.f1_score(truth, scores.argmax(1), average="macro"),
        "auroc": reference.roc_auc_score(np.eye(classes)[truth], scores),
    }
    assert metrics.classification(truth, scores) == pytest.approx({name: 100 * v for name, v in expected.items()})


def test_regression_metrics_equal_scikit_learns():
    truth, predicted = np.random.default_rng(0).uniform(5, 50, (2, 40))
    assert metrics.regression(truth, predicted) == pytest.approx(
        {
            "mae": reference.mean_absolute_error(truth, predicted),
            "rmse": reference.root_mean_squared_error(truth, predicted),
            "mape": reference.mean_absolute_percentage_error(truth, predicted),
        }
    )


def test_retrieval_metrics():
    similarity = np.array([[9, 8, 7, 6], [9, 8, 7, 6], [1, 1, 1, 1], [5, 2, 2, 2]])
    is_right = np.array([[1, 0, 0, 1], [0, 0, 1, 1], [0, 1, 0, 0], [0, 1, 1, 0]], dtype=bool)
    # In the last row one wrong road leads, and the tied wrong one comes first in a third of all orders.
    assert metrics.first_right_ranks(similarity, is_right) == pytest.approx([1, 3, 2.5, 2 + 1 / 3])
    assert metrics.retrieval(np.array([1, 10, 20, 4])) == pytest.approx({"recall_at_10": 0.75, "mrr": 0.35})


@pytest.mark.parametrize("width", [30, 150], ids=["more rows than columns", "fewer"])
def test_the_probe_equals_a_grid_search_with_scikit_learn(width):
    rng = np.random.default_rng(0)
    features, groups = rng.normal(3, rng.uniform(1, 9, width), (120, width)), rng.integers(15, size=120)
    targets = features[:, :2] + rng.normal(0, 6, (120, 2))
    scaled, folds = StandardScaler().fit_transform(features), group_folds(groups, 4, np.random.default_rng(0))

    def error(penalty, test):
        model = Ridge(penalty * (~test).sum()).fit(scaled[~test], targets[~test])
        return ((model.predict(scaled[test]) - targets[test]) ** 2).sum()

    best = min(PENALTIES, key=lambda penalty: sum(error(penalty, folds == fold) for fold in range(4)))
    probe = fit_probe(features, targets, groups)
    assert PENALTIES[0] < probe.penalty == best < PENALTIES[-1]
    np.testing.assert_allclose(probe(features), Ridge(best * 120).fit(scaled, targets).predict(scaled), atol=1e-4)


def test_no_street_lies_on_two_sides_of_a_spatial_split(trained):
    roads = table_of(trained, "roads")
    rows = {ends: row for row, ends in enumerate(zip(roads["u"].to_pylist(), roads["v"].to_pylist(), strict=True))}
    one, other = np.array([(row, rows[v, u]) for (u, v), row in rows.items() if (v, u) in rows]).T
    assert len(one) > 300
    for repeat in range(3):
        folds = np.array(list(spatial_folds(road_districts(roads), repeat)))
        assert len(folds) > 2
        assert (folds.sum(axis=0) == 1).all()
        np.testing.assert_array_equal(folds[:, one], folds[:, other])


def test_a_test_folds_labels_do_not_reach_its_predictions():
    rng = np.random.default_rng(0)
    features, labels, districts = rng.normal(size=(200, 5)), rng.normal(size=200), rng.integers(20, size=200)
    test = next(spatial_folds(districts, 0))
    before, after = (cross_val_predict(features, values[:, None], districts) for values in (labels, labels + 99 * test))
    np.testing.assert_array_equal(before[test], after[test])
    assert (before[~test] != after[~test]).all()


def test_knowing_only_the_district_wins_random_splits_and_not_spatial_ones():
    districts = np.repeat(np.arange(30), 20)
    task = LabelTask(np.arange(600), np.random.default_rng(0).uniform(10, 50, 30)[districts], districts)
    vectors = np.eye(30, dtype=np.float32)[districts]
    assert task.score(vectors, "random", 0)["mae"] < 0.1
    assert task.score(vectors, "spatial", 0)["mae"] > 8


@pytest.mark.parametrize("split", ["random", "spatial"])
def test_retrieval_finds_roads_whose_vectors_hold_their_looks(split):
    rng = np.random.default_rng(0)
    looks, roads, districts = rng.normal(size=(400, 16)), sparse.eye_array(400, format="csr"), np.arange(400) // 20
    photos = [Photos(looks + rng.normal(0, 0.1, looks.shape), roads, districts) for _ in range(2)]
    task = RetrievalTask(np.arange(400), *photos)
    assert task.score(looks @ rng.normal(size=(16, 40)), split, 0)["mrr"] > 0.95
    assert task.score(rng.normal(size=(400, 40)), split, 0)["mrr"] < 0.15
    assert task.score(np.ones((400, 40)), split, 0)["recall_at_10"] == 0
