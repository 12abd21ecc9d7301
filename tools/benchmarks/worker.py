"""A process that holds one workload at a time and runs it on request.

Requests and replies are lines of JSON. A request names a method of `Session` and its arguments.
"""

import gc
import json
import os
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Step = Callable[[], object]


class Session:
    """What the parent can ask for. A `function` is written `module:name`."""

    _step: Step | None = None

    def call(self, function: str, arguments: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(function)(**arguments)

    def load(self, function: str, arguments: dict[str, Any]) -> float:
        """Replace the step with the one that `function` builds, and time its first call."""
        self._step = None
        gc.collect()
        self._step = self.call(function, arguments)
        return self.burst(0)

    def burst(self, seconds: float) -> float:
        """The median time of as many steps as fill `seconds`, and at least one."""
        assert self._step is not None
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            self._step()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def peak_rss(self) -> int:
        """In bytes. `getrusage` would not do: it inherits the parent's peak."""
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    pause = 0.005
    for _ in range(200):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
    raise RuntimeError("this worker's threads never sleep; unset OMP_WAIT_POLICY=active")


def main() -> None:
    # Whatever a library prints goes to stderr, so that stdout carries only replies.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        session = Session()
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            reply = getattr(session, method)(*arguments)
            _wait_until_idle()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
