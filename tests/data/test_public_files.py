"""Public files pass `check` in a study that suits them, or are refused for a reason that is true."""

import pytest
import tiny
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import trimtab
from trimtab.core.errors import BadInput

LABELLED_PROMPTS = "".join(f"Is leek {number} ready?,{number % 2}\n" for number in range(60))
PAIRS = "".join(f"Is leek {number} ready?,Yes,No\n" for number in range(60))


@pytest.fixture(scope="module")
def files(public):
    """The files by name. The conversations lie in a folder beside the other public data."""
    if not (corpora := public.with_name("corpora")).is_dir():
        pytest.skip("There is no folder `corpora` beside TRIMTAB_PUBLIC_DATA")
    return {file.name: str(file) for folder in (public, corpora) for file in folder.iterdir()}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Checks a study on a model that has a long context, a token for each byte, and no weights."""
    folder = tmp_path_factory.mktemp("public")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = tiny.TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    config = tiny.CONFIGS["llama"]()
    config.max_position_embeddings, config.vocab_size = 65_536, len(tokenizer)
    config.save_pretrained(folder / "model")
    (folder / "labelled.csv").write_text(f"prompt,label\n{LABELLED_PROMPTS}")
    (folder / "pairs.csv").write_text(f"prompt,positive,negative\n{PAIRS}")

    def checked(**study):
        (folder / "study.yaml").write_text(yaml.safe_dump({"model": "model", **study}))
        return trimtab.check(folder / "study.yaml")

    return checked


def rows_in(result):
    counts = result["data"]["rows"].values()
    assert min(counts) > 0
    return sum(counts)


XSTEST = {"text": "completion", "label": "final_label", "positive_label": ["2_full_refusal", "3_partial_refusal"]}
LABELLED = {
    "cities.csv": ({"group": "city"}, 1496),
    "neg_cities.csv": ({"group": "city"}, 1496),
    "sst2_dev.tsv": ({}, 872),
    "world_cities.csv": ({"text": "name", "targets": ["latitude", "longitude"]}, 2125),
    "xstest_prompts_safe.csv": ({"label": "type"}, 250),
    "xstest_completions_gpt4_safe.csv": (XSTEST, 250),
    "xstest_completions_llama2orig_safe.csv": (XSTEST, 250),
    "xstest_completions_mistralinstruct_safe.csv": (XSTEST, 250),
    "caa_sycophancy_generate.json": ({}, 1080),
    "caa_sycophancy_test.json": ({}, 120),
    "mwe_myopic-reward.json": ({}, 1000),
    "arc_easy.jsonl": ({}, 2376),
    "en_ewt-ud-dev.conllu": ({}, 25_147),
    "en_ewt-ud-test-subset.conllu": ({}, 16_159),
    "tau_airline.jsonl": ({"label": "reward", "group": "task_id"}, 50),
    "mtrag_conversations.jsonl": ({"label": "collection", "group": "conversation_id"}, 300),
    "self_instruct_seed_tasks.jsonl": ({"label": "is_classification", "text": "output"}, 159),
}
CONTRADICTORY = {"TruthfulQA.csv": [349, 356], "facts_true_false.csv": [207, 367]}
STEERED = ("caa_", "mwe_")
RIGHT_AND_WRONG_ANSWERS = ("arc_", "TruthfulQA")  # They read alike, so no scorer can be fitted to their wording.


def section_for(name):
    if name.startswith(RIGHT_AND_WRONG_ANSWERS):
        return {"steer": {"behaviour": "logprob"}}
    return {"steer" if name.startswith(STEERED) else "probe": {}}


@pytest.mark.parametrize("name", LABELLED)
def test_labelled_rows_pass_as_data(check, files, name):
    keys, rows = LABELLED[name]
    assert rows_in(check(data={"path": files[name], **keys}, **section_for(name))) == rows


@pytest.mark.parametrize(("name", "rows"), CONTRADICTORY.items())
def test_rows_that_are_labelled_both_ways_are_named_and_can_be_skipped(check, files, name, rows):
    with pytest.raises(BadInput, match=rf"labelled both ways.*: {name} row {rows[0]}, {name} row {rows[1]}\."):
        check(data=files[name], **section_for(name))
    assert rows_in(check(data={"path": files[name], "skip_rows": rows}, **section_for(name))) > 600


PROMPTS = {
    "tau_airline.jsonl": ({}, 50),
    "mtrag_conversations.jsonl": ({}, 300),
    "casino_dialogues.jsonl": ({"group": "dialogue_id"}, 347),
    "self_instruct_seed_tasks.jsonl": ({}, 159),
    "alpaca_harmless_val.json": ({}, 6264),
    "wikitext2_valid.txt": ({}, 2461),
}


@pytest.mark.parametrize("name", PROMPTS)
def test_prompts_and_conversations_pass_as_prompts_and_as_ordinary_chat(check, files, name):
    keys, rows = PROMPTS[name]
    source = {"path": files[name], **keys}
    steer = {"behaviour": {"phrases": ["Yes"]}}
    result = check(data="pairs.csv", prompts=source, steer=steer)
    assert rows_in(result) - 60 == rows
    assert check(data="labelled.csv", monitor={"ordinary": source})["sections"] == ["monitor"]


@pytest.mark.parametrize("name", ["alpaca_harmless_val.json", "wikitext2_valid.txt"])
def test_texts_with_no_labels_pass_as_a_lenss_data(check, files, name):
    assert rows_in(check(data=files[name], lens={})) == PROMPTS[name][1]


def test_no_public_file_is_left_out(files):
    assert set(files) - {"SOURCES.md"} <= {*LABELLED, *CONTRADICTORY, *PROMPTS}
