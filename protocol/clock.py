"""A monotonic clock for timeouts on other processes, which excludes this process's suspensions.

After Ctrl-Z and `fg`, or a scheduler's suspend and resume, every process has been idle for a long
time by the wall clock, although none has failed.
"""

import threading
import time
from functools import cache

DEFAULT_TIMEOUT_SECONDS = 60.0  # The default of `fedgap run --patience`.
_TICK_SECONDS = 0.1
_MAX_STEP_SECONDS = 0.4  # A longer interval between two reads counts as this long.


def get_active_time() -> float:
    """Return the seconds since an arbitrary origin, excluding time spent suspended."""
    return _get_clock().read_seconds()


class _ActiveClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds, self._last_read_time = 0.0, time.monotonic()
        threading.Thread(target=self._run_ticks, daemon=True).start()

    def read_seconds(self) -> float:
        with self._lock:
            previous_time, self._last_read_time = self._last_read_time, time.monotonic()
            self._seconds += min(self._last_read_time - previous_time, _MAX_STEP_SECONDS)
            return self._seconds

    def _run_ticks(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.read_seconds()


_get_clock = cache(_ActiveClock)
