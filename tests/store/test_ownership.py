"""A user's files in and around a store, and vectors whose photos are gone, outlive any commands, moves and renames."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from garner_ray import open_city
from garner_ray.cli.main import main
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.ownership import is_own
from tests.made_up import picture, street_grid, table_of, write_tiny_clip
from tests.pages import data_of, text_of

STRAY = (
    "notes.txt", "data/town/notes.txt", "data/town/roads/survey.parquet", "data/town/train/model.safetensors",
    "data/town/images/scratch/sketch.txt", "data/town/images/loose/a/b/page.parquet", "data/town/claims/2024.json",
    "data/town/graphs/receipts/2024/lunch.json", f"data/town/train/backup/model-{'0' * 32}.safetensors",
)  # fmt: skip


def test_every_file_that_a_run_writes_is_known_as_its_own(trained, trained_by_paper):
    for city, runs in ((trained, []), (trained_by_paper, ["previous.json"])):
        foreign = [path for path in files.walk(city.uri()) if not is_own(path)]
        assert {Path(path).name for path in foreign} == {"city.json", "manifest.json", *runs}


def test_a_users_manifest_is_not_overwritten(garner, tmp_path):
    (tmp_path / "town/roads").mkdir(parents=True)
    street_grid(4).to_file(roads := tmp_path / "town/roads/roads.gpkg")
    (mine := tmp_path / "town/roads/manifest.json").write_text('{"title": "Our roads"}')
    assert "not garner-ray's" in garner(
        "prepare-roads", "--store", tmp_path, "--city", "town", "--roads", roads, fails=True
    )
    assert mine.read_text() == '{"title": "Our roads"}'


class Project:
    """A folder that holds a store, and a map and photos within the city's own folder. It knows what must survive."""

    def __init__(self, root, encoders, seed):
        self.root, self.encoders, self.rng, self.count = root, encoders, np.random.default_rng(seed), 0
        self.vectors = {}
        """The first encoder's, by the photo's longitude."""
        self.mine, self.map = {}, "data/town/roads/map.gpkg"
        for name in STRAY:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(json.dumps({"name": name}))
        street_grid(4).to_file(root / "data/town/roads/map.gpkg")
        for _ in range(4):
            self.add_photo()
        self.note_files()
        sources = ["--roads", root / "data/town/roads/map.gpkg", "--images", self.photos]
        self.garner("build-graphs", *sources, "--encoder", encoders[0], "--set", "graphs.radius_m=500")
        self.check_vectors()

    @property
    def photos(self):
        return self.root / "data/town/images"

    def garner(self, *arguments, code=0):
        assert main([*map(str, arguments), "--store", str(self.root / "data"), "--city", "town"]) == code

    def note_files(self):
        found = [*(self.root / name for name in (*STRAY, "data/town/roads/map.gpkg")), *self.photos.rglob("*.jpg")]
        self.mine = {path.relative_to(self.root): hashlib.sha256(path.read_bytes()).digest() for path in found}

    def check_files(self):
        assert {name: hashlib.sha256((self.root / name).read_bytes()).digest() for name in self.mine} == self.mine

    def check_vectors(self):
        """Every photo that was ever there is in the city once, with the vector that it first had."""
        self.garner("embed-svi", "--encoder", self.encoders[0])
        images = table_of(CityStore(str(self.root / "data"), "town"), "images").to_pylist()
        assert len(images) == self.count
        found = {row["lon"]: row["embedding"] for row in images}
        assert found | self.vectors == found
        self.vectors = found

    def pick(self, choices):
        return sorted(choices)[self.rng.integers(len(choices))] if choices else None

    def add_photo(self):
        self.count, exif = self.count + 1, Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (60.0, 12.0, 3.0), 3: "E", 4: (24.0, 54.0, float(self.count))}
        (folder := self.photos / f"day-{self.rng.integers(2)}").mkdir(parents=True, exist_ok=True)
        picture(self.count).save(folder / f"{self.count}.jpg", exif=exif)
        self.note_files()

    def delete_photo(self):
        self.check_vectors()  # Photos may be deleted once they are encoded.
        if photo := self.pick(list(self.photos.rglob("*.jpg"))):
            photo.unlink()
        self.note_files()

    def rename_photos(self):
        if path := self.pick([*self.photos.glob("day-*"), *self.photos.rglob("*.jpg")]):
            path.rename(path.with_stem(f"{path.stem}-{self.rng.integers(10**6)}"))
        self.note_files()

    def move(self):
        self.root = Path(shutil.move(self.root, self.root.with_name(f"moved-{self.rng.integers(10**6)}")))

    def try_another_encoder(self):
        self.garner("embed-svi", "--encoder", self.encoders[1])

    def change_the_graphs(self):
        self.garner("build-graphs", "--set", f"graphs.neighbours={self.rng.integers(2, 5)}")

    def clean(self):
        self.garner("clean")

    def export_over_the_map(self):
        self.garner("export", "--table", "roads", "--out", self.root / self.map, code=2)


class TrainedProject(Project):
    """A project that is also trained, updated and shared. It knows what its named runs and predictors must say."""

    def __init__(self, root, encoders, seed):
        super().__init__(root, encoders, seed)
        self.answers, self.predictions, self.maps = {}, {}, {}
        picture(1).save(root / "query.png")
        self.update_the_map()

    def run(self, *options):
        self.garner("run", "--encoder", self.encoders[0], "--steps", 2, *options)

    def update_the_map(self):
        streets = street_grid(6).drop(self.rng.integers(40))
        self.map = f"map-{self.rng.integers(10**6)}.gpkg"
        streets.assign(owner="Secret Owner", phone=5550123 + streets.index).to_file(self.root / self.map)
        self.run("--roads", self.root / self.map)

    def train_again(self):
        self.run("--seed", self.rng.integers(10**6))

    def answers_of(self, run):
        """The run's vectors, its tables, and what it finds and predicts."""
        city = open_city("town", self.root / "data", run=run)
        found = [city.vectors().tobytes(), city.search(photo=self.root / "query.png").to_json()]
        for table in ("inputs", "phrases", "images", "matches"):
            self.garner("export", "--run", run, "--table", table, "--out", self.root / "table.csv")
            found.append((self.root / "table.csv").read_bytes())
        return found

    def name_a_run(self):
        self.run("--run", name := f"run-{len(self.answers)}")
        self.answers[name], self.maps[name] = self.answers_of(name), self.map

    def take_a_name_again(self):
        manifest = (self.root / "data/town/train/manifest.json").read_bytes()
        self.garner("run", "--run", self.pick(self.answers), "--seed", 10**6, code=2)
        assert (self.root / "data/town/train/manifest.json").read_bytes() == manifest

    def export_over_a_runs_map(self):
        self.garner("export", "--out", self.root / self.maps[self.pick(self.maps)], code=2)

    def save_a_predictor(self):
        self.run()
        city = open_city("town", self.root / "data")
        roads = city.embeddings().set_index("road_id")
        name = f"predictor-{len(self.predictions)}.json"
        city.predict(roads["length_m"][::2] % 7).predictor().save(self.root / name)
        self.predictions[name] = json.loads((self.root / name).read_text())["model"]

    def drop_vectors(self):
        self.check_vectors()
        self.garner("clean", "--drop-vectors")

    def share_a_page(self):
        command = [["report"], ["types"], ["survey", "--budget", 3], ["diff", "--since", "run-0"]][self.rng.integers(4)]
        self.garner(*command, "--run", self.pick([*self.answers, "current"]), "--out", page := self.root / "page.html")
        assert not re.search("Secret Owner|555012|owner|phone", text_of(page).partition("</style>")[2])
        assert data_of(page)["photos"]["thumbnails"] == []

    def check_results(self):
        assert {name: self.answers_of(name) for name in self.answers} == self.answers
        for name, model in self.predictions.items():
            self.garner("run", "--encoder", self.encoders[0], "--model", self.root / "data/town" / model)
            self.garner("predict", "--predictor", self.root / name, "--out", self.root / "predicted.csv")


@pytest.fixture(scope="module")
def encoders(tiny_clip, tmp_path_factory):
    return [tiny_clip, write_tiny_clip(tmp_path_factory.mktemp("other"), seed=1)]


STEPS = ["add_photo", "delete_photo", "rename_photos", "move", "try_another_encoder", "change_the_graphs", "clean"]
STEPS_WITH_RESULTS = [
    "update_the_map", "train_again", "name_a_run", "take_a_name_again", "export_over_a_runs_map", "save_a_predictor",
    "drop_vectors", "share_a_page", "share_a_page",
]  # fmt: skip


@pytest.mark.parametrize(("seed", "is_trained"), [(0, False), (1, False), (2, True), (3, True)])
@pytest.mark.quick(1)
def test_nothing_is_lost_or_leaked_in_any_order_of_commands(tmp_path, encoders, seed, is_trained):
    project = (TrainedProject if is_trained else Project)(tmp_path / "project", encoders, seed)
    steps = project.rng.permutation([*STEPS, *(STEPS_WITH_RESULTS if is_trained else STEPS), "export_over_the_map"])
    if is_trained:
        steps = ["name_a_run", *steps, "train_again", "drop_vectors"]
    for step in steps:
        getattr(project, step)()
        project.check_files()
    project.check_vectors()
    if is_trained:
        project.check_results()


def test_clean_lists_what_would_go_and_drops_vectors_only_when_asked(garner, tmp_path, encoders, capsys):
    project = Project(tmp_path / "project", encoders, 0)
    project.try_another_encoder()
    project.change_the_graphs()
    where, packs = ["--store", project.root / "data"], lambda: len(list(project.photos.glob("vectors-*")))
    planned = garner("clean", *where, "--city", "town", "--dry-run")["paths"]
    project.garner("clean", "--dry-run")
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[1:-1]] == planned != []
    garner("clean", *where)
    assert (packs(), any(map(files.info, planned))) == (2, False)
    garner("clean", *where, "--drop-vectors")
    assert packs() == 1
    project.check_files()
