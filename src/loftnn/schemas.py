"""What cluster files and saved plans may contain."""

import difflib
import itertools
from datetime import datetime
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from loftnn.contact import Contact, ListedContact, PeriodicContact, SatellitePasses
from loftnn.errors import InputError
from loftnn.files import PathLike
from loftnn.units import parse_bytes, parse_bytes_per_second, parse_degrees, parse_seconds

CLUSTER_FORMAT = 1
PLAN_FORMAT = 2  # it adds coded_links


def _both_ways(value: Any) -> tuple[float, ...]:
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, 2):
        raise ValueError("give one rate, or two: from the first to the second, and back")
    return parse_bytes_per_second(values[0]), parse_bytes_per_second(values[-1])


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError(f'{value!r} is no name. Write it in quotes, like "edge"')
    return value.strip()


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _tle(value: Any) -> tuple[str, ...]:
    """Checks a TLE's two lines. It also takes one string, and a first line with a name."""
    given = value.splitlines() if isinstance(value, str) else value
    lines = [str(line).strip() for line in given if line] if isinstance(given, list) else []
    lines = list(filter(None, lines))
    starts_and_lengths = [(line[:2], len(line)) for line in lines[-2:]]
    if len(lines) not in (2, 3) or starts_and_lengths != [("1 ", 69), ("2 ", 69)]:
        raise ValueError("give a TLE's two lines of 69 characters, with their spaces as they are")
    for line in lines[-2:]:
        if str(sum(int(c) if c.isdecimal() else c == "-" for c in line[:-1]) % 10) != line[-1]:
            raise ValueError(f"line {line[0]} fails its checksum. Copy it again")
    return tuple(lines[-2:])


Name = Annotated[str, BeforeValidator(_name)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0, allow_inf_nan=False)]
Rates = Annotated[tuple[float, float], BeforeValidator(_both_ways)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Degrees = Annotated[float, BeforeValidator(parse_degrees)]


class Table(BaseModel):
    """The base of all tables in a file. Keys may have any letter case, and none may be unknown."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("it must be a table of keys and values")
        cleaned = {}
        for key, value in data.items():
            name = key.strip().lower().replace("-", "_")
            if name in cleaned:
                raise ValueError(f"the key {name!r} is there twice. Keep one")
            if name not in cls.model_fields:
                close = difflib.get_close_matches(name, cls.model_fields, 1)
                hint = f"Did you mean {close[0]!r}? " if close else ""
                raise ValueError(
                    f"unknown key {key!r}. {hint}The keys are {', '.join(cls.model_fields)}"
                )
            cleaned[name] = value
        return cleaned


class DeviceTable(Table):
    """A [[device]] of a cluster file."""

    name: Name
    speed: Positive | None = None
    gflops: Positive | None = None
    memory: Annotated[int, BeforeValidator(parse_bytes)] | None = None
    site: Name | None = None
    data: bool = False
    count: Annotated[int, BeforeValidator(_number), Field(ge=1)] = 1

    @model_validator(mode="after")
    def _one_speed(self) -> "DeviceTable":
        if (self.speed is None) == (self.gflops is None):
            raise ValueError("give either 'speed' (1.0 is one core of this machine) or 'gflops'")
        return self


class DefaultLinkTable(Table):
    """The [default_link] of a cluster file, for the pairs that no [[link]] joins."""

    rate: Annotated[float, BeforeValidator(parse_bytes_per_second)] | None = None
    delay: Seconds = 0.0


class ContactTable(Table):
    """The `contact` of a link: periodic, a list of windows, or a satellite's passes."""

    up: Seconds = 0.0
    every: Seconds = 0.0
    after: Seconds = 0.0
    windows: list[tuple[Seconds, Seconds]] = []
    tle: Annotated[tuple[str, str], BeforeValidator(_tle)] | None = None
    latitude: Annotated[Degrees, Field(ge=-90, le=90)] = 0.0
    longitude: Annotated[Degrees, Field(ge=-180, le=360)] = 0.0
    elevation: Annotated[Degrees, Field(ge=0, lt=90)] = 0.0
    start: Annotated[datetime, Field(strict=True)] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> "ContactTable":
        self.contact()
        return self

    def contact(self) -> Contact:
        given = self.model_fields_set
        if given - {"after"} == {"up", "every"}:
            if not 0 < self.up < self.every:
                raise ValueError("'up' must be above 0, and shorter than 'every'")
            return PeriodicContact(self.up, self.every, self.after)
        if given == {"windows"}:
            times = list(itertools.chain(*self.windows))
            if any(earlier >= later for earlier, later in itertools.pairwise(times)):
                raise ValueError("give windows as [start, end], in order and without overlap")
            return ListedContact(tuple(self.windows))
        if self.tle and given - {"start"} == {"tle", "latitude", "longitude", "elevation"}:
            if self.start and not self.start.tzinfo:
                raise ValueError("give 'start' a time zone, as in 2026-03-01T12:00:00Z")
            return SatellitePasses(
                self.tle, self.latitude, self.longitude, self.elevation, self.start
            )
        raise ValueError(
            "give 'up' and 'every' (and maybe 'after'); or 'windows'; or 'tle', 'latitude', "
            "'longitude' and 'elevation' (and maybe 'start')"
        )


class LinkTable(Table):
    """A [[link]] of a cluster file."""

    between: Annotated[list[Name], Field(min_length=2, max_length=2)]
    rate: Rates
    delay: Seconds = 0.0
    shared: bool = False
    contact: ContactTable | None = None


class ClusterFile(Table):
    """A whole cluster file."""

    format_version: int = CLUSTER_FORMAT
    device: Annotated[list[DeviceTable], Field(min_length=1)]
    link: list[LinkTable] = []
    default_link: DefaultLinkTable = DefaultLinkTable()


class StageEntry(Table):
    """One stage of a saved plan."""

    start: int | str
    ranks: list[int]
    shares: list[int | float] | None = None
    budget: float = 1.0
    shard: bool = False
    in_flight: int | None = None
    deferred: int | None = None


class PlanFile(Table):
    """A whole saved plan."""

    format_version: int
    stages: list[StageEntry]
    num_microbatches: int = 1
    all_reduce: str = "auto"
    compression: str | None = None
    compressed_links: list[tuple[int, int]] | None = None
    coded_links: list[tuple[int, int]] | None = None
    channels_last: bool = False
    predicted_step_seconds: Positive | None = None
    predicted_peak_bytes: dict[int, int] | None = None
    model: str | None = None
    explanation: list[str] = []


Schema = TypeVar("Schema", bound=Table)


def validated(schema: type[Schema], data: Any, path: PathLike, newest_format: int) -> Schema:
    """Checks a file's `data` against `schema`. An error names the first fault and its place."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and not 1 <= version <= newest_format:
        raise InputError(
            f"{path} has format_version {version}, and this LoftNN reads up to {newest_format}. "
            "Upgrade LoftNN."
        )
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
    place = ""
    for part in first["loc"]:
        place += f" {part + 1}" if isinstance(part, int) else f", {part}"
    problem = first["msg"].removeprefix("Value error, ")
    if first["type"] == "missing":
        problem = "this key is missing. Add it"
    elif first["type"] == "datetime_type":
        problem = "give a date and a time without quotes, as in 2026-03-01T12:00:00Z"
    elif first["type"] == "list_type" and place in (", device", ", link"):
        problem = f"start each entry with two brackets: [[{place[2:]}]]"
    raise InputError(f"{path}{place}: {problem}.")
