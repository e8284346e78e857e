import re
from pathlib import Path

from garner_ray.cli.parser import build_parser
from garner_ray.config import Settings

ROOT = Path(__file__).parents[1]


def test_every_setting_is_documented_with_its_default():
    documented = dict(re.findall(r"^\| `(\w+\.\w+)` \| `?(.*?)`? \|", (ROOT / "docs/commands.md").read_text(), re.M))
    defaults = {
        f"{section}.{name}": "" if value in (None, ()) else str(value)
        for section, values in Settings().model_dump().items()
        for name, value in values.items()
    }
    assert {name: text.lower() for name, text in documented.items()} == {n: t.lower() for n, t in defaults.items()}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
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
