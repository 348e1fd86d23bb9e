"""A JSON file of results that grows as they come, so that any benchmark can be resumed."""

import fcntl
import hashlib
import json
import os
import platform
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

RESULTS = (Path(__file__).parent / "results").resolve()
SCRATCH = Path("output")


@contextmanager
def lock(name: str, *, wait: bool = True) -> Iterator[bool]:
    """Hold a named lock between processes. Without ``wait``, yields False if another has it."""
    folder = SCRATCH / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / hashlib.sha1(name.encode()).hexdigest()).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
        else:
            yield True


class Results:
    """Several copies of one command may run at once: they share the work between them."""

    def __init__(self, name: str, folder: Path = RESULTS) -> None:
        self.path = folder / f"{name}.json"

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def ensure(self, key: str, compute: Callable[[], Any], *, wait: bool = True) -> Any:
        with lock(f"{self.path}:{key}", wait=wait) as held:
            if held and key not in self.read():
                self._add(key, compute())
        return self.read().get(key)

    def ensure_all(self, jobs: dict[str, Callable[[], Any]]) -> dict[str, Any]:
        for key, compute in jobs.items():
            self.ensure(key, compute, wait=False)
        return {key: self.ensure(key, compute) for key, compute in jobs.items()}

    def _add(self, key: str, value: Any) -> None:
        rounded = json.loads(
            json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}")
        )
        with lock(str(self.path)):
            entries = {"hardware": hardware(), **self.read(), key: rounded}
            lines = [f"{json.dumps(k)}: {json.dumps(entries[k])}" for k in sorted(entries)]
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(".partial")
            partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            partial.replace(self.path)
        print(key, json.dumps(rounded)[:240], flush=True)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.machine())
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__.partition('+')[0]}"


def mean_and_error(values: Sequence[float], digits: int = 3) -> str:
    text = f"{statistics.fmean(values):.{digits}f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values) / len(values) ** 0.5:.{digits}f}"
    return text.replace("-", "−")


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def runs(results: dict[str, Any], prefix: str) -> list[Any]:
    """The results of every seed or split under ``prefix``."""
    return [value for key, value in results.items() if key.rpartition("/")[0] == prefix]


def column(rows: Sequence[Any], *path: str, digits: int = 3) -> str:
    """The mean and standard error of one nested entry."""
    for key in path:
        rows = [row[key] for row in rows]
    return mean_and_error(rows, digits)
