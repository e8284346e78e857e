"""Each kind of source of photos, written into a folder. But for a bare folder's, the photos are a few bytes each."""

import json
import tarfile

from tests.made_up import write_csv, write_located_photo


def place(number):
    return {"lon": 24.9 + number / 100, "lat": 60.2 + number % 3 / 100}


def table_of_paths(folder, numbers):
    for number in numbers:
        (folder / f"{number}.jpg").write_text(str(number))
    everything = range(max(numbers) + 1)
    return write_csv(folder / "photos.csv", [{"id": n, "path": f"{n}.jpg", **place(n)} for n in everything])


def table_of_ids(folder, numbers):
    for number in numbers:
        (folder / f"{number}.jpg").write_text(str(number))
    return write_csv(folder / "photos.csv", [{"id": n, **place(n)} for n in range(max(numbers) + 1)])


def bare_folder(folder, numbers):
    for number in numbers:
        write_located_photo(folder / f"{number}.jpg", number)
    return folder


def folder_of_tars(folder, numbers):
    for number in numbers:
        (folder / "photo").write_text(str(number))
        (folder / "place").write_text(json.dumps(place(number)))
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            tar.add(folder / "photo", f"{number}.jpg")
            tar.add(folder / "place", f"{number}.json")
    return folder
