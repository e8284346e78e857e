"""faiss-gpu stays installed, and `make install-gpu` removes nothing that it cannot replace."""

import os
import shutil
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from garner_ray.errors import GarnerError
from garner_ray.graphs.faiss_build import has_faiss_gpu

ROOT = Path(__file__).parents[2]
STAND_IN = tomllib.loads((ROOT / "cluster/faiss-gpu/pyproject.toml").read_text())["project"]


def test_the_stand_in_meets_every_requirement_for_faiss_cpu():
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines += (ROOT / "constraints.txt").read_text().splitlines()
    required = [Requirement(line) for line in lines if line.startswith(STAND_IN["name"])]
    assert [STAND_IN["version"] in requirement.specifier for requirement in required] == [True, True]


def test_the_stand_in_is_not_taken_for_a_second_faiss(tmp_path, monkeypatch):
    real = metadata.distributions
    monkeypatch.setattr(metadata, "distributions", lambda name: real(name=name, path=[str(tmp_path)]))

    def install(name, version):
        (folder := tmp_path / f"{name}.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        metadata.MetadataPathFinder().invalidate_caches()

    install("faiss_gpu", "1.15.1")
    install("faiss_cpu", STAND_IN["version"])
    assert has_faiss_gpu()
    install("faiss_cpu", "1.16.1")
    with pytest.raises(GarnerError, match="both installed"):
        has_faiss_gpu()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("machine", "can_install", "swaps"), [("x86_64", True, True), ("x86_64", False, False), ("aarch64", False, False)]
)
def test_faiss_is_removed_only_where_it_can_be_replaced(tmp_path, machine, can_install, swaps):
    programs = {
        "uname": f"echo Linux {machine}",
        "pip": f'echo "$1" >> {tmp_path}/calls; test "$1" != install || {"true" if can_install else "false"}',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    command = ["make", "--file", ROOT / "Makefile", "--old-file=.venv/installed", "install-gpu", f"BIN={tmp_path}"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    made = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (made.returncode == 0, "uninstall" in (tmp_path / "calls").read_text()) == (swaps, swaps)
    assert ("x86_64 only" in made.stderr) == (machine == "aarch64")
