"""The suite of probing tasks on BERT and the English Web Treebank. It prints the figures of docs/results.md."""

import time

import pytest
import yaml

from trimtab.display.figures import interval
from trimtab.pipelines.running import run_study

pytestmark = pytest.mark.reproduce


def test_bert_reads_surface_tasks_before_syntax_and_syntax_before_altered_sentences(tmp_path, public):
    files = [public / "en_ewt-ud-dev.conllu", public.with_name("corpora") / "en_ewt-ud-test-subset.conllu"]
    study = {"model": "google-bert/bert-base-uncased", "tasks": {"treebank": list(map(str, files))}}
    (path := tmp_path / "ewt.yaml").write_text(yaml.safe_dump(study))
    start, start_cpu = time.monotonic(), time.process_time()
    result = run_study(path)
    seconds, cpu_seconds = time.monotonic() - start, time.process_time() - start_cpu

    found = result["tasks"]
    print(f"\n{result['verdict']} in {seconds:.0f} s, with {cpu_seconds:.0f} s of CPU: {result['report']}")
    for name, task in found["tasks"].items():
        places = [interval(task[key]) for key in ("peak", "expected_layer", "centre_of_gravity")]
        baselines = [f"{key} {one['accuracy']['value']:.0%}" for key, one in task["baselines"].items()]
        print(name, f"{task['chance']:.0%}", interval(task["accuracy"], share=True), *baselines, *places, sep=" | ")
    print(f"{len(found['order'])} of {found['pairs']} pairs are in a clear order")
    for gap in found["order"]:
        print(gap["earlier"], "before", gap["later"], interval(gap["layers"]))

    order = {(gap["earlier"], gap["later"]) for gap in found["order"]}
    assert {("length", "relation"), ("word_content", "relation"), ("relation", "swapped_words")} <= order
    assert cpu_seconds < 15 * 60
