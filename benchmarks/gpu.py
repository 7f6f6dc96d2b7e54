"""Time generation, a scan, serving, training, a neuron sweep and two studies at the size of an 8B model, in one table.

It needs the small model in the Hugging Face cache, 16 GB of disk, and for the studies TRIMTAB_PUBLIC_DATA. It uses no
network. Without CUDA it runs the same code at small sizes, where the targets do not apply.
"""

import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import serving
import torch
import training
import transformers
import watching
import yaml
from large_models import CONFIGS, Widths, random_model, save_widened
from measuring import SMALL, instructions, measure, timed_study
from rich.console import Console
from rich.table import Table

from trimtab.backends.exact.attention import without_cudnn
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.prepacking import prepack
from trimtab.core.example import Prompt
from trimtab.model.loading import choose_device, quiet_transformers
from trimtab.model.locating import locate
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec
from trimtab.model.tokenizer_loading import load_encoder
from trimtab.model.tokens import Encoder, Tokens

STUDIES = Path(__file__).parents[1] / "studies"
SWEPT_ROLLOUTS = 95_000
LEAST_TOKENS_A_SECOND = {12: 1000, 1536: 22_000}


@dataclass(frozen=True)
class Sizes:
    """The defaults are those that the targets are for."""

    generating: Callable[[], Any] = CONFIGS["8B"]
    sweeping: Callable[[], Any] = CONFIGS["4B"]
    widths: Widths = Widths()  # noqa: RUF009
    rows: tuple[int, ...] = (12, 48, 192, 768, 1536)
    tokens: int = 96
    rollouts: int = 3072
    """The rollouts that one call of a sweep writes on a GPU."""
    prompts: int = 2000
    reply_tokens: int = 256
    long_sample: int = 8192


def _small_config() -> Any:
    return transformers.LlamaConfig(hidden_size=512, intermediate_size=1024, num_hidden_layers=4, vocab_size=49_152)


WITHOUT_A_GPU = Sizes(_small_config, _small_config, Widths(720, 1536, 9, 49_408), (12, 48), 16, 96, 100, 16, 256)


class Line(NamedTuple):
    """A line of the table."""

    work: str
    ours: str
    baseline: str
    target: str
    met: bool | None


def _engine_and_model(config: Any, device: torch.device, encoder: Encoder) -> tuple[Engine, Any]:
    """An engine as a study loads it, and the same model as transformers runs it."""
    return Engine(random_model(config, device), encoder, prepare=prepack), random_model(config, device)


def _our_rate(engine: Engine, prompts: list[Tokens], rows: int, tokens: int) -> float:
    """Tokens a second, with a different edit on every four rows. Reading the prompts and capturing are timed too."""
    edits = watching.pushes(engine, rows // len(prompts) // len(watching.STRENGTHS), 1)
    timed = measure(partial(generate, engine, prompts, edits, tokens))
    return sum(len(reply.tokens) for arm in timed.result for reply in arm) / timed.seconds


def _plain_rate(model: Any, encoder: Encoder, prompts: list[Tokens], rows: int, tokens: int) -> float:
    """Tokens a second in transformers' `generate`, with no edit."""
    ids = [list(prompt.ids) for prompt in prompts] * (rows // len(prompts))
    batch = encoder.tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt").to(model.device)
    options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    with without_cudnn():  # It would slow the baseline down as well.
        timed = measure(partial(model.generate, **batch, **options))
    return (timed.result.numel() - batch.input_ids.numel()) / timed.seconds


def _rates(engine: Engine, model: Any, rows: int, tokens: int) -> tuple[float, float]:
    prompts = [engine.encoder.encode(Prompt(text)) for text in watching.GENERIC]
    return _our_rate(engine, prompts, rows, tokens), _plain_rate(model, engine.encoder, prompts, rows, tokens)


def generation_scan_and_serving(sizes: Sizes, device: torch.device, encoder: Encoder) -> Iterator[Line]:
    engine, model = _engine_and_model(sizes.generating(), device, encoder)
    _rates(engine, model, 12, 4)  # The first call of each kernel loads it.
    for rows in sizes.rows:
        ours, plain = _rates(engine, model, rows, sizes.tokens)
        least = LEAST_TOKENS_A_SECOND.get(rows, 0)
        target = f"{least:,} and the baseline" if least else "the baseline"
        figures = (f"{ours:,.0f} tokens/s", f"{plain:,.0f} in transformers")
        yield Line(f"Generation, {rows:,} rows", *figures, target, ours >= max(least, plain))
    print(f"Decoding was {engine.progress.decoding}.", file=sys.stderr)

    found = watching.scan_beside_a_plain_pass(engine, model, repeats=3)
    scan, plain_pass = found["scan"].seconds, found["plain"].seconds
    yield Line("A scan", f"{scan:.2f} s", f"{plain_pass:.2f} s in a plain pass", "the baseline", scan <= plain_pass)

    rates = serving.serving_rates(engine, model, repeats=3, tokens=sizes.tokens)
    figures = (f"{rates.watched:,.0f} tokens/s", f"{rates.usual:,.0f} with hooks behind a lock")
    yield Line("Serving 16 clients", *figures, "twice the baseline", rates.watched >= 2 * rates.usual)
    yield Line("The edit's and the monitor's cost", f"{rates.cost:.1%}", "", "10%", rates.cost <= 0.1)


def training_step(sizes: Sizes, device: torch.device) -> Iterator[Line]:
    model = random_model(sizes.generating(), device)
    cost = training.step_cost(model, sizes.reply_tokens, sizes.long_sample, steps=4, repeats=2)
    figures = (f"{cost.seconds:.3f} s", f"{cost.plain_seconds:.3f} s in a plain peft loop")
    yield Line("A step of LoRA training", *figures, "1.1 times the baseline", cost.ratio <= 1.1)
    work = f"LoRA on samples of up to {sizes.long_sample:,} tokens"
    yield Line(work, f"{cost.peak / 1e9:.1f} GB", "", "80 GB", cost.peak <= 80e9)


def neuron_sweep(sizes: Sizes, device: torch.device, encoder: Encoder) -> Iterator[Line]:
    """A sweep is many equal calls, so one is timed and scaled. The baseline takes half the rows, to fit the card."""
    engine, model = _engine_and_model(sizes.sweeping(), device, encoder)
    prompts = [encoder.encode(Prompt(text)) for text in watching.GENERIC]
    _rates(engine, model, 12, 4)
    all_tokens = SWEPT_ROLLOUTS * sizes.tokens
    ours = all_tokens / _our_rate(engine, prompts, sizes.rollouts, sizes.tokens) / 60
    plain = all_tokens / _plain_rate(model, encoder, prompts, sizes.rollouts // 2, sizes.tokens) / 60
    work = f"{SWEPT_ROLLOUTS:,} rollouts, scaled from {sizes.rollouts:,}"
    yield Line(work, f"{ours:.1f} min", f"{plain:.1f} min in transformers", "8 min", ours <= 8)


def _steering_study(folder: Path, sizes: Sizes) -> dict[str, Any]:
    """The bundled `refusal`, with its pairs of replies given in turn to many more prompts."""
    study = yaml.safe_load((STUDIES / "refusal.yaml").read_bytes())
    replies = pl.read_csv(STUDIES / "data/refusal.csv").drop("prompt")
    prompts = pl.Series("prompt", instructions()[: sizes.prompts])
    rows = replies[[index % len(replies) for index in range(len(prompts))]].with_columns(prompts)
    rows.write_csv(folder / "pairs.csv")
    study["steer"]["sizes"] = {"reply_tokens": sizes.reply_tokens}
    return study | {"data": "pairs.csv"}


def whole_studies(sizes: Sizes, device: torch.device, small: ModelSource) -> Iterator[Line]:
    """Each study is a `trimtab run` in a new process, with an empty home."""
    if not os.environ.get("TRIMTAB_PUBLIC_DATA"):
        yield Line("Whole studies", "not run", "", "TRIMTAB_PUBLIC_DATA is not set", None)
        return
    cities = {"path": str(Path(os.environ["TRIMTAB_PUBLIC_DATA"], "cities.csv").absolute()), "group": "city"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with quiet_transformers():
            save_widened(small.folder, folder / "model", sizes.widths, device)
        _free_the_card()
        studies = [
            (f"`refusal` on {sizes.prompts:,} prompts", _steering_study(folder, sizes), "over 270 s", 100),
            ("A probe on cities.csv", {"data": cities, "probe": {}}, "136 s", 40),
        ]
        for work, study, earlier, most_seconds in studies:
            (folder / "study.yaml").write_text(json.dumps(study | {"model": "./model"}))
            seconds, verdict = timed_study(str(folder / "study.yaml"))
            baseline = f"{earlier} in 0.2.0, recorded on an H100"
            met = seconds <= most_seconds
            yield Line(f"{work} ({verdict})", f"{seconds:.0f} s", baseline, f"{most_seconds} s", met)


def _free_the_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    small = locate(ModelSpec(id=SMALL))
    device = choose_device(small.spec)
    on_cuda = device.type == "cuda"
    sizes = Sizes() if on_cuda else WITHOUT_A_GPU
    title = torch.cuda.get_device_name(device) if on_cuda else "No CUDA: small models, to which no target applies"
    table = Table("Work", "trimtab", "Baseline", "Target on an H100", "Met", title=title)
    encoder = load_encoder(small)
    parts = (
        generation_scan_and_serving(sizes, device, encoder),
        training_step(sizes, device),
        neuron_sweep(sizes, device, encoder),
        whole_studies(sizes, device, small),
    )
    try:
        for part in parts:
            for *cells, met in part:
                table.add_row(*map(str, cells), "" if met is None or not on_cuda else "yes" if met else "NO")
            _free_the_card()
    finally:
        Console(width=160).print(table)


if __name__ == "__main__":
    main()
