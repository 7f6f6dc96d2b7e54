"""Samples and a model to train on them, without a study."""

import os
import signal

import planted

from trimtab.core.progress import Progress
from trimtab.core.store import Store
from trimtab.data.rows import read_chat
from trimtab.data.spec import TRAIN_ONLY, RowSource
from trimtab.model.spec import ModelSpec
from trimtab.stages import sets
from trimtab.stages.model import described_model
from trimtab.stages.stage_context import StageContext
from trimtab.train import checkpoint
from trimtab.train.fit import trained_adapter


def prepared(folder, weights, progress=None, reply="sure w1", **keys):
    folder.mkdir(exist_ok=True)
    ctx = StageContext(Store(folder / "store"), progress or Progress())
    lines = [{"prompt": row["prompt"]} | ({"reply": reply} if reply else {}) for row in planted.rows(20)]
    source = RowSource(path=planted.write_csv(folder / "samples.csv", lines))
    samples = sets.train_split(ctx, sets.stored_rows(ctx, read_chat([source], TRAIN_ONLY)))
    return ctx, described_model(ctx, ModelSpec(**{"id": str(weights), "dtype": "float32"} | keys)), samples


def killed_at(last_step, folder, weights, training):
    """Train with a checkpoint after every step, and kill this process. It is for a process of its own."""

    def kill(doing, step, steps):
        if step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoint.Checkpoint.is_due = True
    trained_adapter(*prepared(folder, weights, Progress(kill)), training, 0)
