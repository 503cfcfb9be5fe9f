"""The display of a run's progress and remaining time."""

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_MIN_REMAINING_SECONDS = 3  # no progress line is printed closer to the end
_MAX_LINE_INTERVAL_SECONDS = 60
_MIN_UPDATE_INTERVAL_SECONDS = 0.02  # a large cluster finishes thousands of blocks per second


class RunProgress(Progress):
    """A progress bar on a terminal. Elsewhere, a line every 10% and at least every minute."""

    def __init__(self, console: Console, total: int) -> None:
        super().__init__(
            *(BarColumn(), TaskProgressColumn(), f"of {total:,} federation{'s' * (total != 1)},"),
            *(TimeElapsedColumn(), "so far,", TimeRemainingColumn(), "left"),
            console=console,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
            speed_estimate_period=600,
            redirect_stdout=False,
        )
        self._task, self._total, self._finished = self.add_task("", total=total), total, 0
        self._last_line_time, self._last_update_time = self.get_time(), float("-inf")

    def record_finished_block(self, federation_count: int) -> None:
        """Count a finished block of `federation_count` federations."""
        self._finished += federation_count
        if (
            self.get_time() - self._last_update_time >= _MIN_UPDATE_INTERVAL_SECONDS
            or self._finished == self._total
        ):
            self._last_update_time = self.get_time()
            self.update_partial_progress(0)

    def update_partial_progress(self, federation_count: float) -> None:
        """Report the work done in unfinished blocks, in federations. Progress never decreases."""
        (task,), now = self.tasks, self.get_time()
        previous_fraction = task.completed / self._total
        self.update(self._task, completed=max(self._finished + federation_count, task.completed))
        fraction, remaining_seconds = task.completed / self._total, task.time_remaining
        is_line_due = (
            int(10 * fraction) > int(10 * previous_fraction)
            and (remaining_seconds or 0) >= _MIN_REMAINING_SECONDS
        )
        if self.disable and (
            is_line_due or now - self._last_line_time >= _MAX_LINE_INTERVAL_SECONDS
        ):
            self._last_line_time, suffix = (
                now,
                f", {remaining_seconds:.0f} s left" if remaining_seconds else "",
            )
            self.console.print(
                f"{fraction:.0%} of {self._total:,} federation{'s' * (self._total != 1)}{suffix}"
            )
