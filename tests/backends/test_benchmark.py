import runpy
from pathlib import Path

import numpy as np
import tiny

from trimtab.backends.exact.engine import Engine
from trimtab.model.tokens import Encoder, Tokens


def test_the_benchmark_times_the_same_work_on_both_sides():
    ctx = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/sweep.py"))
    sequences = [Tokens((1, *range(10 + n, 12 + 2 * n), 7), 3 + n) for n in range(6)]
    candidates = list(enumerate(np.linalg.qr(np.random.default_rng(0).normal(size=(tiny.WIDTH, 3)))[0].T.astype("f")))
    work = (sequences[:3], sequences[3:], candidates)
    exact = ctx["exact_sweep"](Engine(tiny.model(), Encoder(tiny.tokenizer())), *work)
    np.testing.assert_allclose(exact, ctx["usual_loop"](tiny.model(), *work), atol=1e-4)
