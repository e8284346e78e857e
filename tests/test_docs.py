import inspect
import re
import shlex
import tomllib
from pathlib import Path

import garner_ray
from garner_ray.cli.parser import build_parser, parse
from garner_ray.pipeline import config

ROOT = Path(__file__).parents[1]


def test_every_setting_is_documented_with_its_default():
    documented = dict(re.findall(r"^\| `(\w+\.\w+)` \| `?(.*?)`? \|", (ROOT / "docs/commands.md").read_text(), re.M))
    defaults = {
        f"{section}.{name}": "" if value in (None, ()) else str(value)
        for section, values in config.resolve({}).items()
        for name, value in values
    }
    assert {name: text.lower() for name, text in documented.items()} == {n: t.lower() for n, t in defaults.items()}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], page


def test_every_command_and_option_is_documented():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        for word in {name, *re.findall(r"--[\w-]+", command.format_usage())}:
            assert re.search(rf"(`|garner | ){word}\b", pages), word


def pages():
    return {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def test_every_public_python_name_and_argument_is_documented():
    section = pages()["using.md"].partition("## Python")[2]
    names = set(garner_ray.__all__) - {"__version__"}
    for public in (garner_ray.City, garner_ray.Prediction, garner_ray.Predictor):
        for name, method in inspect.getmembers(public, callable):
            if not name.startswith("_"):
                names |= {name, *inspect.signature(method).parameters} - {"self", "options"}
    assert {name for name in names if not re.search(rf"\b{name}\b", section)} == set()


def test_every_example_command_is_accepted():
    pattern = r"^ *(?:garner |ray job submit .*?jobs/(\w+)\.py ?)(.*)"
    examples = [found for text in pages().values() for found in re.findall(pattern, text.replace("\\\n", " "), re.M)]
    assert len(examples) > 20
    for job, rest in examples:
        words = shlex.split(rest, comments=True)
        if job:
            words.insert(0, job.replace("_", "-"))
        config.from_assignments(parse(words).set)


def test_the_settings_options_files_and_targets_that_pages_name_exist():
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for command in commands for flag in command._option_string_actions}
    flags |= {"--fake-gpu-nodes", "--working-dir", "--no-restart"}  # Of `cluster/local.py`, and of Ray.
    sections = "|".join(config.resolve({}))
    for name, text in pages().items():
        assert set(re.findall(rf"`(?:--set )?((?:{sections})\.\w+)[`=]", text)) <= set(config.options()), name
        assert set(re.findall(r"`(--[a-z-]+)", text)) <= flags, name
        for path in re.findall(r"`([\w/]+/\w+\.(?:py|yaml))`", text):
            assert (ROOT / path).exists() or (ROOT / "garner_ray" / path).exists(), (name, path)
        for target in re.findall(r"`make ([\w-]+)", text):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(), (name, target)


def test_the_architecture_names_every_package_in_its_layer_of_the_import_contract():
    rows = re.findall(r"^\| (\d+) \| (.*?) \| (.*) \|$", pages()["architecture.md"], re.M)
    documented = {name: (int(layer), line) for layer, names, line in rows for name in re.findall(r"`(.*?)`", names)}
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    layers = {name: number for number, names in enumerate(contract["layers"]) for name in names.split(" | ")}
    assert set(layers) - set(documented) == {"__main__"}
    source = ROOT / "garner_ray"
    for name, (layer, _) in documented.items():
        assert layer == layers[name.partition("/")[0]], name
        assert (source / name).is_dir() or (source / f"{name}.py").exists(), name
    for marker in source.glob("*/**/__init__.py"):
        package = marker.parent.relative_to(source)
        assert str(package) in documented or f"`{package.name}`" in documented[str(package.parent)][1], package
