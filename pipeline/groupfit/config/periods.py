"""The calendar of a rolling fit: the time buckets, and the length or half-life of a window."""

import re
from datetime import datetime
from typing import Literal, NamedTuple
lazy from zoneinfo import ZoneInfo

from groupfit.errors import UsageError

type BaseUnit = Literal["second", "month", "number", "us", "ns"]
SECONDS_PER_HOUR, SECONDS_PER_DAY = 3600, 86400
# A month has no fixed length in seconds, so periods with different base units can't be combined.
PERIOD_UNITS: dict[str, tuple[BaseUnit, int]] = {
    "s": ("second", 1),
    "min": ("second", 60),
    "h": ("second", SECONDS_PER_HOUR),
    "d": ("second", SECONDS_PER_DAY),
    "w": ("second", 7 * SECONDS_PER_DAY),
    "mo": ("month", 1),
    "q": ("month", 3),
    "y": ("month", 12),
    "": ("number", 1),
}
# By default, a half-life of fewer units than this has buckets of the next finer unit.
MIN_HALF_LIFE_UNITS = 4
FINER_UNITS = {"y": "mo", "q": "mo", "w": "d"}
MIN_DECAY_STEPS = 100  # per half-life, so that rounding a time down to its step changes its weight by under 0.7%
FIRST_MONDAY_SECONDS = 4 * SECONDS_PER_DAY  # since 1970-01-01
OBSERVATION_COUNT_PATTERN = re.compile("([1-9][0-9]{0,8})obs")


class BucketGrid(NamedTuple):
    """Bucket b covers [start + b·step, start + (b + 1)·step), in base units since 1970 or in plain numbers."""

    base_unit: BaseUnit
    step: int
    start: int = 0

    @property
    def has_bucket_per_timestamp(self) -> bool:
        return self.base_unit in ("us", "ns")

    def depends_on_time_zone(self, time_zone: str) -> bool:
        """Return whether buckets follow local time in `time_zone`.

        Buckets that divide an hour stay in UTC if the zone's offset allows, which separates the two occurrences of
        the repeated hour when daylight saving time ends.
        """
        if time_zone == "UTC" or self.has_bucket_per_timestamp:
            return False
        divides_hour = self.base_unit == "second" and SECONDS_PER_HOUR % self.step == 0
        return not (divides_hour and datetime(2020, 1, 1, tzinfo=ZoneInfo(time_zone)).timestamp() % self.step == 0)


class WindowCalendar(NamedTuple):
    """The windows of a rolling fit. One ends with each bucket in which a group has rows."""

    grid: BucketGrid
    is_observation_based: bool  # whether `length` and `half_life` count a group's distinct times
    length: int | None = None  # in buckets; None for a window that expands from the group's first bucket
    half_life: float | None = None  # in steps of `decay_grid`
    decay_grid: BucketGrid | None = None  # the resolution of a row's age, unless the calendar is observation-based
    is_half_life_in_months: bool = False  # instead of steps, which are then days

    def with_decay_by_bucket(self) -> WindowCalendar:
        """Return the calendar of releases before 0.4.0, in which a row's age was counted in whole buckets."""
        assert self.half_life and self.decay_grid
        half_life = self.half_life * (1 if self.is_half_life_in_months else self.decay_grid.step) / self.grid.step
        return WindowCalendar(self.grid, False, half_life=half_life, decay_grid=self.grid)


def parse_calendar(flag: str, period: str, every: str | None, time_type: str) -> WindowCalendar:
    """Parse the `period` of --window or --half-life, and --every. For `all` and `252obs`, `time_type` sets the unit."""
    default_step = "1" if time_type == "integer" else "1d"
    if match := OBSERVATION_COUNT_PATTERN.fullmatch(period):
        if every or not time_type.startswith("timestamp"):
            grid = _parse_grid(every or default_step)
        else:
            grid = BucketGrid("ns" if time_type.endswith("_ns") else "us", 1)
        if flag == "--window":
            return WindowCalendar(grid, True, length=int(match[1]))
        return WindowCalendar(grid, True, half_life=int(match[1]))
    if period == "all" and flag == "--window":
        return WindowCalendar(_parse_grid(every or default_step), False)
    count, unit = _parse_period(flag, period)
    step_unit = FINER_UNITS.get(unit, unit) if flag == "--half-life" and count < MIN_HALF_LIFE_UNITS else unit
    grid = _parse_grid(every or f"1{step_unit}")
    base_unit, unit_size = PERIOD_UNITS[unit]
    if flag == "--half-life":
        if (base_unit == "number") != (grid.base_unit == "number"):
            raise UsageError(f'--half-life "{period}" and --every "{every}" must both have a unit, or neither.')
        decay_grid = _choose_decay_grid(base_unit, count * unit_size, time_type)
        half_life = count * unit_size / (1 if base_unit == "month" else decay_grid.step)
        return WindowCalendar(grid, False, None, half_life, decay_grid, is_half_life_in_months=base_unit == "month")
    if base_unit != grid.base_unit or count * unit_size % grid.step:
        raise UsageError(f'{flag} "{period}" is not a whole number of buckets of --every "{every}".')
    return WindowCalendar(grid, False, length=count * unit_size // grid.step)


def _choose_decay_grid(base_unit: BaseUnit, half_life: int, time_type: str) -> BucketGrid:
    """Return the steps in which weights decay. Timestamps are rounded down, or else each row could be a cell."""
    if base_unit == "number":
        return BucketGrid("number", 1)
    if base_unit == "month" or time_type == "date":
        return BucketGrid("second", SECONDS_PER_DAY)
    steps = (step for step in (SECONDS_PER_HOUR, 60) if step * MIN_DECAY_STEPS <= half_life)
    return BucketGrid("second", next(steps, 1))


def _parse_grid(every: str) -> BucketGrid:
    """Return the grid for a value of --every. Weeks start on Monday."""
    count, unit = _parse_period("--every", every)
    base_unit, unit_size = PERIOD_UNITS[unit]
    return BucketGrid(base_unit, count * unit_size, FIRST_MONDAY_SECONDS if unit == "w" else 0)


def _parse_period(flag: str, text: str) -> tuple[int, str]:
    """Return the count and the unit of a period such as 60mo. A plain number has an empty unit."""
    match = re.fullmatch(r"([1-9][0-9]{0,17})|([1-9][0-9]{0,4})(s|min|h|d|w|mo|q|y)", text)
    if not match:
        raise UsageError(
            f'{flag} "{text}" is not a period. Write a count and one of s, min, h, d, w, mo, q and y (60mo), '
            "or a plain number for an integer column. --window and --half-life also accept observations (252obs), "
            'and --window "all" is an expanding window.'
        )
    return int(match[1] or match[2]), match[3] or ""
