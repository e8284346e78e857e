"""Trains a model of travel times through a city's module, and scores it on districts that it never saw.

    garner run --city manhattan --roads manhattan/roads.gpkg --no-images
    garner export --city manhattan --table module --out module.safetensors
    garner export --city manhattan --table roads --out roads.parquet
    python examples/travel_time.py module.safetensors roads.parquet manhattan/speeds.csv

`speeds.csv` has `u`, `v` and `speed_kph`. The trips are synthetic: random walks, whose times follow from those speeds.
"""

import argparse
import copy
from dataclasses import dataclass

import h3
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from garner_ray.nn import RoadEncoder

FOLDS = 5
TRIP_ROADS = 8
BATCH_TRIPS = 64
STEPS_BETWEEN_CHECKS = 25


@dataclass(frozen=True)
class Trips:
    """Trips of `TRIP_ROADS` roads each: the roads' indices in the module, their lengths, and each trip's time."""

    roads: Tensor
    km: Tensor
    minutes: Tensor

    def __getitem__(self, rows: Tensor) -> "Trips":
        return Trips(self.roads[rows], self.km[rows], self.minutes[rows])


def random_trips(roads: pd.DataFrame, count: int, rng: np.random.Generator) -> Trips:
    """Walk along the given roads alone, with no U-turn. Walks that meet a dead end are dropped."""
    starts, ends = roads["u"].to_numpy(), roads["v"].to_numpy()
    leaving = roads.groupby("u").indices
    walks = []
    for first in rng.integers(len(roads), size=count):
        walk = [first]
        while len(walk) < TRIP_ROADS:
            onward = [road for road in leaving.get(ends[walk[-1]], ()) if ends[road] != starts[walk[-1]]]
            if not onward:
                break
            walk.append(rng.choice(onward))
        else:
            walks.append(walk)
    km = roads["length_m"].to_numpy(np.float32)[walks] / 1000
    minutes = 60 * (km / roads["speed_kph"].to_numpy(np.float32)[walks]).sum(axis=1)
    return Trips(torch.tensor(roads["index"].to_numpy()[walks]), torch.tensor(km), torch.tensor(minutes))


class TravelTime(nn.Module):
    """Gives each road a pace from its vector, and adds up a trip's times."""

    def __init__(self, encoder: nn.Module, dim: int, usual_pace: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(0.3), nn.Linear(dim, 64), nn.GELU(), nn.Linear(64, 1))
        self.usual_pace = usual_pace

    def forward(self, trips: Trips) -> Tensor:
        pace: Tensor = self.usual_pace * self.head(self.encoder(trips.roads)).squeeze(-1).exp()
        return (pace * trips.km).sum(dim=1)


def error_s(model: TravelTime, trips: Trips) -> Tensor:
    """Return the mean absolute error of the trips' times, in seconds."""
    return 60 * nn.functional.l1_loss(model(trips), trips.minutes)


def train_and_score(model: TravelTime, training: Trips, validation: Trips, test: Trips, steps: int) -> float:
    """Return the error on the `test` trips, at the step that was best for the `validation` trips."""
    groups = [{"params": model.head.parameters(), "lr": 1e-3}, {"params": model.encoder.parameters(), "lr": 1e-4}]
    optimiser = torch.optim.AdamW(groups)
    checks = []
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        error_s(model.train(), training[torch.randint(len(training.minutes), (BATCH_TRIPS,))]).backward()
        optimiser.step()
        if step % STEPS_BETWEEN_CHECKS == 0 or step == steps:
            with torch.no_grad():
                checks.append((float(error_s(model.eval(), validation)), float(error_s(model, test))))
    return min(checks)[1]


def compare(module: RoadEncoder, roads: pd.DataFrame, steps: int) -> pd.DataFrame:
    """Return each kind of vector's error on each fold of districts. No test trip shares a road with a training one."""
    rng = np.random.default_rng(0)
    districts = pd.factorize(roads["h3"].map(lambda cell: h3.cell_to_parent(cell, 8)))[0]
    folds = rng.permutation(districts.max() + 1)[districts] % FOLDS
    with torch.no_grad():
        vectors = module(torch.arange(len(module.road_ids)))
    errors = []
    for fold in range(FOLDS):
        is_test = folds == fold
        is_validation = folds == (fold + 1) % FOLDS
        training = random_trips(roads[~is_test & ~is_validation], 20_000, rng)
        validation = random_trips(roads[is_validation], 3000, rng)
        test = random_trips(roads[is_test], 3000, rng)
        pace = float(training.minutes.sum() / training.km.sum())
        torch.manual_seed(fold)
        encoders = {
            "frozen": nn.Embedding.from_pretrained(vectors),
            "tuned": copy.deepcopy(module),
            "random": nn.Embedding.from_pretrained(torch.randn_like(vectors)),
        }
        found = {"one speed for all roads": float(60 * (pace * test.km.sum(dim=1) - test.minutes).abs().mean())}
        for name, encoder in encoders.items():
            torch.manual_seed(fold)
            found[name] = train_and_score(TravelTime(encoder, module.dim, pace), training, validation, test, steps)
        errors.append(found)
    return pd.DataFrame(errors)


def main() -> None:
    """Print the mean error of each kind of vector, with its standard deviation over the folds, and each fold's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("module", "roads", "speeds"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    module = RoadEncoder.load(arguments.module)
    roads = pd.read_parquet(arguments.roads, columns=["road_id", "u", "v", "length_m", "h3"])
    speeds = pd.read_csv(arguments.speeds).groupby(["u", "v"], as_index=False)["speed_kph"].mean()
    ends = {"u": str, "v": str}
    roads = roads.astype(ends).merge(speeds[speeds["speed_kph"] > 0].astype(ends))
    roads["index"] = module.indices(roads["road_id"]).numpy()
    print("| Vectors | MAE of a trip on held-out districts | In each fold |\n|---|---|---|")
    for name, errors in compare(module, roads, arguments.steps).items():
        by_fold = ", ".join(f"{error:.1f}" for error in errors)
        print(f"| {name} | {errors.mean():.1f} ± {errors.std():.1f} s | {by_fold} |")


if __name__ == "__main__":
    main()
