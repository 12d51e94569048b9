"""The current stage of this process and its completed fraction, for a progress display."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass


@dataclass
class Progress:
    """Progress that the working thread writes and a display thread reads."""

    is_displayed: bool = False
    stage: str = "Starting"
    fraction_callback: Callable[[], float] | None = None
    fit_count: int = 0  # of the running job
    finished_fit_count: int = 0

    def begin_stage(self, stage: str) -> None:
        """Start the stage labeled `stage`, with an unknown completed fraction."""
        self.stage, self.fraction_callback = stage, None

    def get_description(self) -> str:
        """Return the label of the stage, after the position in a job of several fits."""
        prefix = f"{self.finished_fit_count:,} of {self.fit_count:,} fits done. " if self.fit_count > 1 else ""
        return prefix + self.stage

    def get_fraction(self) -> float | None:
        """Return the completed fraction of a job of several fits, or else of the stage; None if it is unknown."""
        fit_count, stage_fraction = self.fit_count, self._get_stage_fraction()
        return (self.finished_fit_count + (stage_fraction or 0)) / fit_count if fit_count > 1 else stage_fraction

    def _get_stage_fraction(self) -> float | None:
        with suppress(Exception):  # the callback's query may have been closed by the working thread
            if self.fraction_callback and 0 < (fraction := self.fraction_callback()) < 1:
                return fraction
        return None


progress = Progress()
