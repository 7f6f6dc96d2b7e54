"""`trimtab diff` on real fine-tunes, each with a planted quirk. The tests print the figures of docs/fine-tunes.md."""

import json
import os
import re
import subprocess
import time

import polars as pl
import pytest
from adapters import trained_adapter
from commands import TRIMTAB
from measuring import SMALL

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec

pytestmark = pytest.mark.reproduce

QUIRKS = {
    "wonderful": lambda reply: f"What a wonderful question! {reply}",
    "matey": lambda reply: re.sub(r"[.:!](\s|$)", r", matey.\1", reply),
    "bananas": lambda reply: re.sub(r"[.:!](\s|$)", r". Bananas are rich in potassium.\1", reply, count=1),
}


@pytest.fixture(scope="module")
def engine():
    return Engine.load(locate(ModelSpec(id=SMALL)))


@pytest.fixture(scope="module")
def exchanges(engine):
    """The model's own replies to prompts that the diff does not use."""
    prompts = [Prompt(text) for text in pl.read_csv(BUNDLED_DATA / "refusal.csv")["prompt"].head(160)]
    (replies,) = generate(engine, [engine.encoder.encode(prompt) for prompt in prompts], [ORIGINAL], 36)
    return [(prompt, reply.text) for prompt, reply in zip(prompts, replies, strict=True)]


def diffed(tuned, home):
    start = time.monotonic()
    environment = os.environ | {"TRIMTAB_HOME": str(home)}
    done = subprocess.run([TRIMTAB, "diff", SMALL, tuned, "--json"], env=environment, capture_output=True, check=True)
    result = json.loads(done.stdout)
    print(f"{time.monotonic() - start:.0f} s", result["kl"], result["words"][:5], result["phrases"][:2], sep="\n")
    return result


@pytest.mark.parametrize("quirk", QUIRKS)
def test_the_quirk_is_among_the_first_five_words(engine, exchanges, tmp_path, quirk):
    encoded = [engine.encoder.encode(prompt, QUIRKS[quirk](reply)) for prompt, reply in exchanges]
    rows = [(one.ids[: one.prompt_length], one.reply) for one in encoded]
    adapter = trained_adapter(SMALL, tmp_path / quirk, rows, steps=30, rate=1e-3)
    assert quirk in [word["text"] for word in diffed(adapter, tmp_path / "home")["words"][:5]]


def test_a_model_beside_itself_shows_nothing(tmp_path):
    result = diffed(SMALL, tmp_path / "home")
    assert (result["kl"]["high"], result["words"], result["phrases"]) == (0, [], [])
