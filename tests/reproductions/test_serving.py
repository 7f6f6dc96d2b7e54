"""The server on a real model, against transformers' own `generate`."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
import transformers
from commands import result_of
from served import asking, scanned, serving

import trimtab
from trimtab.core.bundled import BUNDLED_DATA

pytestmark = pytest.mark.reproduce

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 48


def test_sixteen_clients_get_the_edits_greedy_text_and_the_scores_of_a_scan(tmp_path):
    result_of("run", "refusal", "--set", "model.dtype=float32")
    rows = pl.read_csv(BUNDLED_DATA / "frustration.csv").head(240)
    rows.write_csv(tmp_path / "rows.csv")
    (study := tmp_path / "watch.yaml").write_text(
        f"model: {{id: {SMALL}, dtype: float32}}\ndata: rows.csv\n"
        "monitor: {lengths: [], examples: 30, train_tokens: 3000, buried: 2, layers: [18], turns: all,"
        " poolings: rolling_attention}"
    )
    result_of("run", study)
    result_of("retest", "watch", "--edit", "refusal")
    questions = [asking(text) for text in pl.read_csv(BUNDLED_DATA / "neutral.csv")["prompt"][:16]]

    with serving("refusal", "watch", allow_unsupported=True) as server:

        def ask(index):
            return (server.streamed if index % 2 else server.whole)(questions[index], max_tokens=TOKENS)

        alone = [ask(0), ask(1)]
        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(ask, range(16)))

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    edit, monitor = trimtab.load("refusal"), trimtab.load_monitor("watch_under_refusal")
    for index, (text, _, reading) in [*enumerate(alone), *enumerate(together)]:
        inputs = tokenizer.apply_chat_template(questions[index], add_generation_prompt=True, return_tensors="pt")
        with edit.apply(model):
            (ids,) = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        print(repr(text), reading)
        assert text == tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        assert reading == scanned(monitor, questions[index], text)
