"""How settings are declared. Each stage owns one section of them."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Choices = dict[str, Any]
"""The settings that a user has set, by dotted name, such as `train.steps`. None resets a setting to its default."""


@dataclass(frozen=True)
class Option:
    """A setting's flag and properties, as in `Annotated[int, Option("--steps")]`. A field's docstring is its help."""

    flag: str = ""
    metavar: str = "N"
    choices: Callable[[], list[str]] = list
    """Returns the values to list in `--help`, for a setting whose type is not a `Literal`."""
    is_file: bool = False
    """Whether the value is a path, which must exist. A result depends on the file's content, not on the path."""
    of_one_city: bool = False
    """Whether the value can suit only one city, so that a command for all cities refuses it."""
    affects_result: bool = True
    is_remembered: bool = True


class Unused(NamedTuple):
    """Some settings that another leaves without effect."""

    names: list[str]
    cause: str
    """The name of the setting whose value leaves `names` without effect."""
    reason: str
    """The end of the sentence "X has no effect, because ...", followed by what to do."""


def _known_encoding(name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError("Name a text encoding, such as utf-8, cp1250 or shift_jis") from None


TextEncoding = Annotated[str | None, AfterValidator(_known_encoding)]


def _split_commas(given: Any) -> Any:
    texts = [given] if isinstance(given, str) else given
    is_text = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    return [name.strip() for text in texts for name in text.split(",") if name.strip()] if is_text else given


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
"""A list of names, which may also be given as one comma-separated string."""


def _parse_pairs(given: Any) -> Any:
    """Return (name, value) pairs from a config file's table, which may be nested, or from a string `a=b,c=d`."""
    if isinstance(given, dict):
        nested = {f"{name}.{key}": one for name, of in given.items() if isinstance(of, dict) for key, one in of.items()}
        pairs = {name: value for name, value in given.items() if not isinstance(value, dict)} | nested
        words = {True: "yes", False: "no"}
        return [(name, words[one] if isinstance(one, bool) else str(one)) for name, one in pairs.items()]
    texts = _split_commas(given)
    if any(isinstance(text, str) and "=" not in text for text in texts):
        raise ValueError("Write each as NAME=VALUE")
    listed = [tuple(map(str.strip, text.rsplit("=", 1))) if isinstance(text, str) else text for text in texts]
    values: dict[str, str] = {}
    for name, value in listed:
        if values.setdefault(name, value) != value:
            raise ValueError(f"It gives {name} two values, {values[name]!r} and {value!r}. Give one")
    return listed


Pairs = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_parse_pairs)]


def parse_named_files(given: Any, name_of: Callable[[str], str]) -> Any:
    """Return dicts with a `name` and a `file`, from a config file's table that is keyed by name, or from `NAME=FILE`.

    `name_of` is given a file that has no name. It returns one, or raises `ValueError`.
    """
    if isinstance(given, dict):
        return [{"name": name} | (how if isinstance(how, dict) else {"file": how}) for name, how in given.items()]
    entries = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        if isinstance(entry, str):
            name, file = entry.split("=", 1) if "=" in entry else (name_of(entry), entry)
            entries.append({"name": name, "file": file})
        else:
            entries.append(entry)
    return entries


class Section(BaseModel):
    """The base of a group of settings, such as a stage's. It is immutable, and refuses unknown names."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def options(cls) -> dict[str, Option]:
        """Return each setting's `Option`, by the setting's name."""
        return {
            name: next((note for note in field.metadata if isinstance(note, Option)), Option())
            for name, field in cls.model_fields.items()
        }

    def inputs(self) -> dict[str, Any]:
        """Return the settings that a result depends on, except for files, which are compared by content."""
        names = {name for name, option in self.options().items() if option.affects_result and not option.is_file}
        return self.model_dump(mode="json", include=names)

    def files(self) -> dict[str, str | None]:
        """Return the settings whose values are paths, by name."""
        return {name: getattr(self, name) for name, option in self.options().items() if option.is_file}


S = TypeVar("S", bound=Section)


class SectionOwner(Generic[S]):
    """A stage, or the runtime: what gives a section of the settings its name and its class."""

    name: str
    settings: type[S]

    def key(self, setting: str) -> str:
        """Return a setting's dotted name, such as `train.steps`."""
        return f"{self.name}.{setting}"

    def defaults(self, earlier: "Settings") -> dict[str, Any]:
        """Return the defaults that follow from the settings of the earlier sections."""
        return {}


class RuntimeSettings(Section):
    """Settings for where and how a run computes. They are not remembered from one run to the next."""

    device: Annotated[Literal["auto", "cpu", "gpu"], Option(is_remembered=False)] = "auto"
    """Where to compute. `auto` uses GPUs if the cluster has some, or if its autoscaler may add some."""
    ray: Annotated[Literal["auto", "always"], Option(is_remembered=False)] = "auto"
    """When to start Ray. On one machine with no GPU, `auto` starts it only for work that is worth parallelising."""
    wait_s: Annotated[float, Option(is_remembered=False)] = Field(default=900, gt=0)
    """Seconds to wait for machines, or for another run on the same city, before giving up."""


class _Runtime(SectionOwner[RuntimeSettings]):
    name = "runtime"
    settings = RuntimeSettings


RUNTIME = _Runtime()


class Settings(dict[str, Section]):
    """The complete settings: one `Section` for each stage and for the runtime, by name."""

    def of(self, owner: SectionOwner[S]) -> S:
        """Return the section that belongs to `owner`."""
        return cast(S, self[owner.name])

    def changed(self, owner: SectionOwner[S], **values: Any) -> "Settings":
        """Return a copy with new values in the section of `owner`. They are not validated."""
        return Settings(self | {owner.name: self.of(owner).model_copy(update=values)})
