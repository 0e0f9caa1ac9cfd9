"""The windows in which a link is up. Times are seconds from the start of a run."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from loftnn.errors import InputError

Window = tuple[float, float]

_DAY_SECONDS = 86400.0
_PREDICTED_DAYS = 30  # a TLE is of no use for longer


@dataclass(frozen=True)
class PeriodicContact:
    """A link that is up for `up_seconds` of every `every_seconds`, from `after_seconds` on."""

    up_seconds: float
    every_seconds: float
    after_seconds: float = 0.0

    def windows(self) -> Iterator[Window]:
        for start in itertools.count(self.after_seconds, self.every_seconds):
            yield start, start + self.up_seconds


@dataclass(frozen=True)
class ListedContact:
    """A link that is up in the listed (start, end) windows."""

    times: tuple[Window, ...]

    def windows(self) -> Iterator[Window]:
        return iter(self.times)


@dataclass(frozen=True)
class SatellitePasses:
    """A link that is up while a satellite is above `elevation_degrees` at a ground station.

    The orbit is a two-line element set (TLE). Without a `start`, time runs from its epoch.
    """

    tle: tuple[str, str]
    latitude_degrees: float
    longitude_degrees: float
    elevation_degrees: float
    start: datetime | None

    def windows(self) -> Iterator[Window]:
        try:
            from skyfield.api import EarthSatellite, load, wgs84
        except ImportError:
            raise InputError("A contact with a TLE needs skyfield: pip install skyfield") from None
        scale = load.timescale()
        satellite = EarthSatellite(*self.tle, ts=scale)
        start = scale.from_datetime(self.start) if self.start else satellite.epoch
        if (days := abs(start - satellite.epoch)) > _PREDICTED_DAYS:
            raise InputError(
                f"A contact's start is {days:.0f} days from the epoch of its TLE, which holds for "
                f"{_PREDICTED_DAYS}. Give a current TLE, or drop start."
            )
        return self._passes(
            satellite, wgs84.latlon(self.latitude_degrees, self.longitude_degrees), start
        )

    def _passes(self, satellite: Any, station: Any, start: Any) -> Iterator[Window]:
        least = self.elevation_degrees
        risen = 0.0 if (satellite - station).at(start).altaz()[0].degrees > least else None
        for day in range(_PREDICTED_DAYS):
            times, events = satellite.find_events(station, start + day, start + day + 1, least)
            for time, event in zip(times, events, strict=True):
                seconds = float(time - start) * _DAY_SECONDS
                if event == 0:
                    risen = seconds
                elif event == 2 and risen is not None:
                    yield risen, seconds
                    risen = None
        if risen is not None:  # it never sets
            yield risen, _PREDICTED_DAYS * _DAY_SECONDS


Contact = PeriodicContact | ListedContact | SatellitePasses
