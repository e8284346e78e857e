"""The release's number. CHANGELOG.md has a section for it."""

__version__ = "0.4.0"
