"""Time the sides of a comparison in turn, in one run."""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def instructions() -> list[str]:
    """Alpaca's where the public data is at hand, and otherwise the bundled neutral prompts."""
    alpaca = Path(os.environ.get("TRIMTAB_PUBLIC_DATA", ""), "alpaca_harmless_val.json")
    if alpaca.is_file():
        return [row["instruction"] for row in json.loads(alpaca.read_bytes())]
    with (Path(__file__).parents[1] / "studies/data/neutral.csv").open(encoding="utf-8") as file:
        return [row["prompt"] for row in csv.DictReader(file)]


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak: float
    """Bytes: the process's resident memory, or on a GPU the most that torch held."""
    result: Any

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.peak / 1e9:5.2f} GB"


def measure(job: Callable[[], Any]) -> Measure:
    process, done, cuda = psutil.Process(), threading.Event(), torch.cuda.is_available()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    start, result = time.perf_counter(), job()
    if cuda:
        torch.cuda.synchronize()
    done.set()
    return Measure(time.perf_counter() - start, torch.cuda.max_memory_allocated() if cuda else peak, result)


def compare(sides: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, Measure]:
    """Each side's median time and highest peak."""
    rounds = [{name: measure(job) for name, job in sides.items()} for _ in range(repeats)]
    return {
        name: Measure(
            statistics.median(one[name].seconds for one in rounds), max(one[name].peak for one in rounds), last.result
        )
        for name, last in rounds[-1].items()
    }


def timed_study(study: str, **environment: str) -> tuple[float, str]:
    """The seconds that `trimtab run` takes in a new process with an empty home, and the verdict."""
    command = [str(Path(sys.executable).with_name("trimtab")), "run", study, "--json"]
    with tempfile.TemporaryDirectory() as home:
        start = time.perf_counter()
        ran = subprocess.run(command, env=os.environ | environment | {"TRIMTAB_HOME": home}, capture_output=True)
        seconds = time.perf_counter() - start
    if not ran.stdout or "verdict" not in (result := json.loads(ran.stdout)):
        raise RuntimeError(f"The study {study} failed: {(ran.stdout + ran.stderr).decode()[-2000:]}")
    return seconds, result["verdict"]


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best floating-point operations per second that large square products reach."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return (
        10 * 2 * size**3 / min(measure(lambda: [(matrix @ matrix)[0, 0] for _ in range(10)]).seconds for _ in range(5))
    )


class Products:
    """Counts the operations of a model's linear layers, within `counting`."""

    def __init__(self, model: Any) -> None:
        self.operations = 0
        self._layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(self._count))
            yield

    def _count(self, module: Any, _: Any, output: torch.Tensor) -> None:
        self.operations += 2 * output.numel() * module.in_features
