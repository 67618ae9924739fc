"""Times as the CF conventions store them: a number of units since an epoch, in some calendar.

A moment is split into a day and the nanoseconds within it, since an epoch in the year 1 is further
away than 64 bits of nanoseconds reach.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.numeric.dtypes import DType

_SECOND = 10**9
_DAY = 86400 * _SECOND
_UNITS = {"day": _DAY, "hour": 3600 * _SECOND, "minute": 60 * _SECOND, "second": _SECOND}
_UNITS |= {"millisecond": 10**6, "microsecond": 1000, "nanosecond": 1}
_SHORT_UNITS = {"d": "day", "h": "hour", "hr": "hour", "min": "minute", "sec": "second"}
_SHORT_UNITS |= {"s": "second", "ms": "millisecond", "msec": "millisecond", "us": "microsecond"}
_DATETIME_DAYS = 106_750  # datetime64[ns] reaches this many whole days on each side of 1970.
_COMMON = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
_LEAP = [31, 29, *_COMMON[2:]]
# The day on which each month starts, for as many years as it takes the calendar to repeat.
_CYCLES = {
    name: np.cumsum([0, *months])
    for name, months in {
        "noleap": _COMMON,
        "all_leap": _LEAP,
        "360_day": [30] * 12,
        "julian": _LEAP + 3 * _COMMON,
    }.items()
}
_JULIAN_1970 = 719_530  # The Julian day count of the Gregorian 1970-01-01.
_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_DATE = re.compile(
    r"(\d{1,4})(?:-(\d\d?)(?:-(\d\d?))?)?"
    r"(?:[T ]\s*(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.(\d*))?)?)?)?"
    r"\s*(?:Z|UTC|GMT)?(?:([+ -])(\d\d?)(?::?(\d\d))?)?"
)


def calendar_name(given: object) -> str:
    name = str(given or "standard").lower()
    return _ALIASES.get(name, name)


@dataclass(frozen=True)
class TimeUnits:
    step: int
    """Nanoseconds."""
    epoch: tuple[int, int]
    calendar: str
    dtype: DType
    """That of the decoded times: datetime64, timedelta64, or ISO text where NumPy has no type."""

    @staticmethod
    def of_dates(units: str, calendar: str) -> "TimeUnits":
        if calendar not in (*_CYCLES, "standard", "proleptic_gregorian"):
            raise BadRequest(f"the calendar {brief(calendar)} is not one that arrayfs knows")
        unit, _, epoch = units.partition(" since ")
        dtype = np.dtype("U26" if calendar in _CYCLES else "M8[ns]")
        return TimeUnits(_step(unit, calendar), _parse_date(epoch, calendar), calendar, dtype)

    @staticmethod
    def of_durations(units: str) -> "TimeUnits":
        return TimeUnits(_step(units, ""), (0, 0), "", np.dtype("m8[ns]"))

    def decode(self, numbers: NDArray[Any], known: NDArray[np.bool_]) -> NDArray[Any]:
        """Both have one axis. A time that is not `known` is NaT."""
        result = np.full(numbers.shape, "NaT", self.dtype)
        numbers = numbers[known]
        days = numbers.astype(np.float64) * (self.step / _DAY) + self.epoch[0]
        is_text = self.calendar in _CYCLES
        if is_text:
            fits, span = (days >= 0) & (days < _day_number(10000, 1, 1, self.calendar)), "0 to 9999"
        else:
            fits, span = abs(days) < _DATETIME_DAYS, "1678 to 2261"
        if not fits.all():
            raise BadRequest(
                f"the time {numbers[~fits][0]} lies outside the years {span}, "
                "which are all that can be decoded"
            )
        days, within = self._split(numbers)
        result[known] = self._text(days, within) if is_text else days * _DAY + within
        return result

    def encode(self, times: NDArray[Any], whole: bool) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The numbers for `times`, none of which is NaT, and which of them need no rounding."""
        if self.calendar in _CYCLES:
            moments = [_parse_date(text, self.calendar) for text in times.tolist()]
            days, within = np.array(moments, np.int64).reshape(-1, 2).T
        else:
            days, within = np.divmod(times.astype(np.int64), _DAY)
        # Python's integers cannot overflow.
        elapsed = (days - self.epoch[0]).astype(object) * _DAY + (within - self.epoch[1])
        if not whole:
            return (elapsed / self.step).astype(np.float64), np.ones(times.shape, bool)
        steps = elapsed // self.step
        exact = (elapsed % self.step == 0) & (abs(steps) < 2**63)
        return np.where(exact, steps, 0).astype(np.int64), exact

    def _split(self, numbers: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        whole = (np.floor(numbers) if numbers.dtype.kind == "f" else numbers).astype(np.int64)
        if self.step > _DAY:
            days, within = whole * (self.step // _DAY), np.zeros_like(whole)
        else:
            days, steps = np.divmod(whole, _DAY // self.step)
            within = steps * self.step
        if numbers.dtype.kind == "f":
            within += self._fractions(numbers.astype(np.float64), whole)
        carried, within = np.divmod(within + self.epoch[1], _DAY)
        return days + carried + self.epoch[0], within

    def _fractions(self, numbers: NDArray[Any], whole: NDArray[Any]) -> NDArray[Any]:
        """The nanoseconds after `whole` steps, rounded as xarray rounds them."""
        if self.calendar in _CYCLES or abs(self.epoch[0]) > _DATETIME_DAYS:
            return np.asarray(np.rint((numbers - whole) * (self.step / 1000)), np.int64) * 1000
        total = np.where(numbers == whole, 0, numbers * self.step).astype(np.int64)
        return np.where(numbers == whole, 0, total - whole * self.step)

    def _text(self, days: NDArray[Any], within: NDArray[Any]) -> list[str]:
        starts = _CYCLES[self.calendar]
        cycles, days = np.divmod(days, starts[-1])
        month = np.searchsorted(starts, days, "right") - 1
        year = cycles * (len(starts) // 12) + month // 12
        clocks = np.datetime_as_string(within.astype("M8[ns]"), "us")
        columns = (year, month % 12 + 1, days - starts[month] + 1, clocks)
        return [
            f"{y:04}-{m:02}-{d:02}{clock[10:].removesuffix('.000000')}"
            for y, m, d, clock in zip(*(column.tolist() for column in columns), strict=True)
        ]


def _step(unit: str, calendar: str) -> int:
    name = unit.strip().lower()
    name = _SHORT_UNITS.get(name) or name.removesuffix("s")
    if (name, calendar) == ("month", "360_day"):
        return 30 * _DAY
    if (name, calendar) == ("common_year", "noleap"):
        return 365 * _DAY
    if (step := _UNITS.get(_SHORT_UNITS.get(name, name))) is None:
        raise BadRequest(f"{brief(unit)} is no unit of time that has a fixed length")
    return step


def _parse_date(text: str, calendar: str) -> tuple[int, int]:
    try:
        if not (found := _DATE.fullmatch(text.strip())):
            raise ValueError
        year, month, day = (int(part or 1) for part in found.group(1, 2, 3))
        hour, minute, second, *zone = (int(part or 0) for part in found.group(4, 5, 6, 9, 10))
        if hour > 24 or minute > 59 or second > 60:
            raise ValueError
        days = _day_number(year, month, day, calendar)
    except ValueError:
        raise BadRequest(f"{brief(text)} is no date of the {calendar} calendar") from None
    ahead = (zone[0] * 60 + zone[1]) * (-1 if found[8] == "-" else 1)
    seconds = (hour * 60 + minute - ahead) * 60 + second
    carried, within = divmod(seconds * _SECOND + int((found[7] or "").ljust(9, "0")[:9]), _DAY)
    return days + carried, within


def _day_number(year: int, month: int, day: int, calendar: str) -> int:
    """Counted from 1970 in the calendars that NumPy has, and from the year 0 in the others."""
    if calendar == "standard" and (year, month, day) < (1582, 10, 15):
        return _day_number(year, month, day, "julian") - _JULIAN_1970
    if (starts := _CYCLES.get(calendar)) is None:
        return int(np.datetime64(f"{year:04}-{month:02}-{day:02}").astype(np.int64))
    cycles, at = divmod(year * 12 + month - 1, len(starts) - 1)
    if not (1 <= month <= 12 and 1 <= day <= starts[at + 1] - starts[at]):
        raise ValueError
    return int(cycles * starts[-1] + starts[at] + day - 1)
