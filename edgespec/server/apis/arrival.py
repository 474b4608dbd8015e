"""When a request came, for the APIs that say how long it took."""

import re
import time
from dataclasses import dataclass, field

LOADING_HEADER = "x-loading-seconds"  # in which the router says how long it held a request back


@dataclass(frozen=True)
class Arrival:
    loading: float = 0.0  # seconds for which it had waited for its model by then
    at: float = field(default_factory=time.perf_counter)

    @staticmethod
    def after(header: str) -> "Arrival":
        return Arrival(float(header) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?(e-[0-9]{1,3})?", header) else 0.0)

    @property
    def seconds_since(self) -> float:
        return self.loading + time.perf_counter() - self.at
