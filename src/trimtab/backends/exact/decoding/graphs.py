"""Replay steps of decoding as CUDA graphs.

A small batch's step launches thousands of short kernels, and the GPU waits for Python between them. A graph launches
them all with one call. It holds for one shape only, so shapes are rounded up to a few that recur.
"""

import logging
from collections.abc import Callable
from functools import cache, partial

import torch

from trimtab.backends.exact.decoding.step import Shape
from trimtab.backends.exact.engine import Engine

CAPTURED = "captured as CUDA graphs"
LENGTH_MULTIPLE = 16
"""Attention kernels are fastest when the number of keys is a multiple of this."""

_ROW_COUNTS = (4, 16, 32, 64, 128, 192, 256, 384, 512)
"""A larger batch keeps the GPU busy without a graph, and its shape changes too often to repay a capture."""
_SPARE_KEYS = 4096
"""About how many keys a captured step may read needlessly, over all its rows, so that its graph lasts longer."""

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]
"""Records the kernels that a function launches, without running them, and gives a function that launches them."""


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def obstacle_to_capture(engine: Engine) -> str | None:
    """Why this model's step cannot be captured on any device, or None if it can."""
    if engine.family.attention == "recurrent":
        return "the model has recurrent layers"
    if engine.family.experts_axis:
        return "the model routes tokens to experts"
    if any(tensor.device != engine.device for tensor in engine.model.parameters()):
        return "the model is offloaded, or spread over several devices"
    if getattr(engine.model, "is_quantized", False):
        return "the model is quantised"
    if engine.positions.is_dynamic:
        return "the model's rotary frequencies are dynamic"
    return None


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All captures on a device use one stream, because cuBLAS keeps some memory for each stream that it has seen."""
    return torch.cuda.Stream(device)


def cuda_capture(device: torch.device) -> Capture | None:
    """A way to capture on a device, or None if it has no graphs. All that it captures shares one pool of memory."""
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()

    def capture(function: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # A failed capture leaves its own stream current, so the outer block puts the present one back.
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream(device)),
            torch.cuda.graph(graph, pool, _capture_stream(device), capture_error_mode="thread_local"),
        ):
            function()
        return graph.replay

    return capture


class StepRunner:
    """Runs a step at any shape, by replaying a graph where it can."""

    def __init__(self, engine: Engine, step: Callable[[Shape], None], whole: Shape) -> None:
        """`whole` is the size of the batch's memory."""
        self._engine = engine
        self._step = step
        self._whole = whole
        self._replays: dict[Shape, Replay] = {}
        self._capture = cuda_capture(engine.device)
        self._obstacle = engine.failed_capture or obstacle_to_capture(engine)
        if self._capture is None:
            self._obstacle = "the device is not CUDA"

    @property
    def method(self) -> str:
        """Whether steps are captured, and if not, why."""
        return f"uncaptured, because {self._obstacle}" if self._obstacle else CAPTURED

    def run(self, needed: Shape, steps: int) -> None:
        """Run some steps on at least the rows and the keys that are needed."""
        if self._obstacle or needed.rows > _ROW_COUNTS[-1]:
            shape = self._within_memory(needed.rows, rounded_up(needed.length, LENGTH_MULTIPLE), needed.samples)
            for _ in range(steps):
                self._step(shape)
            return
        rows = next(count for count in _ROW_COUNTS if count >= needed.rows)
        multiple = rounded_up(_SPARE_KEYS // rows, 2 * LENGTH_MULTIPLE)
        shape = self._within_memory(rows, rounded_up(needed.length, multiple), needed.samples)
        for _ in range(steps):
            if shape in self._replays:
                self._replays[shape]()
            else:
                self._step(shape)  # Kernels must have run once before they are captured.
                self._try_to_capture(shape)

    def _within_memory(self, rows: int, length: int, samples: bool) -> Shape:
        return Shape(min(rows, self._whole.rows), min(length, self._whole.length), samples)

    def _try_to_capture(self, shape: Shape) -> None:
        """A capture runs no kernel, so after one that fails the batch can go on as it was."""
        if self._obstacle or self._capture is None:
            return
        try:
            self._replays[shape] = self._capture(partial(self._step, shape))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            self._obstacle = self._engine.failed_capture = f"a capture failed ({cause})"
            logging.getLogger(__name__).warning("Decoding goes on %s.", self.method)
