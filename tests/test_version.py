import re
from pathlib import Path

import yaml

from garner_ray import __version__

ROOT = Path(__file__).parents[1]


def test_the_changelog_and_the_citation_have_this_version():
    releases = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    numbers = [tuple(map(int, release.split("."))) for release in releases]
    assert numbers == sorted(set(numbers), reverse=True)
    assert releases[0] == __version__ == yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"]
