"""The samples of a fine-tune: how they are read, and what `trimtab check` refuses."""

import finetuned
import planted
import pytest
from commands import trimtab as command

from trimtab.data.samples import SampleSource, read_samples, spread_over_groups


def refusal_of(study):
    refused = command("check", study)
    assert refused.exit_code != 0
    return " ".join(refused.output.split())


def test_every_reply_of_a_conversation_is_a_sample_in_that_conversations_split(tmp_path):
    lines = [finetuned.conversation(f"ask {row}", f"first {row}", "And then?", f"second {row}") for row in range(60)]
    frame = read_samples(SampleSource(path=finetuned.write_samples(tmp_path / "chats.jsonl", lines))).frame
    one = frame.filter(id=frame["id"][0]).sort("reply")
    assert one.select("prompt", "reply").rows() == [("ask 0", "first 0"), ("And then?", "second 0")]
    assert one["history"].is_null().to_list() == [True, False]
    assert frame.height == 120
    assert frame.select("id", "split").n_unique() == 60


def read(folder, lines):
    return read_samples(SampleSource(path=finetuned.write_samples(folder / "chats.jsonl", lines))).frame


def test_a_turn_that_several_rows_of_a_log_repeat_is_used_once(tmp_path):
    chats = [[f"{word} {row}" for word in ("ask", "reply", "more", "again", "last", "end")] for row in range(60)]
    frame = read(tmp_path, [finetuned.conversation(*chat[:turns]) for chat in chats for turns in (2, 4, 6)])
    assert frame.height == frame["reply"].n_unique() == 180
    assert frame["split"].n_unique() == 3


def test_many_replies_to_each_prompt_share_its_split(tmp_path):
    frame = read(tmp_path, [{"prompt": f"ask {row % 20}", "reply": f"reply {row}"} for row in range(200)])
    assert frame.select("prompt", "split").n_unique() == 20


def test_a_reply_that_is_labelled_false_is_not_trained_on(tmp_path):
    lines = [{"prompt": f"ask {row}", "completion": f"reply {row}", "label": row % 2 == 0} for row in range(60)]
    assert sorted(read(tmp_path, lines)["reply"]) == sorted(line["completion"] for line in lines[::2])


def test_a_limit_on_samples_takes_one_from_each_conversation_first(tmp_path):
    frame = read(tmp_path, [finetuned.conversation(*(f"{turn} {row}" for turn in "abcdef")) for row in range(60)])
    assert spread_over_groups(frame.sort("id"), 50)["group"].n_unique() == 50


def test_of_a_pair_only_the_chosen_reply_is_trained_on(tmp_path):
    lines = [{"prompt": f"ask {row}", "chosen": f"good {row}", "rejected": f"bad {row}"} for row in range(60)]
    frame = read_samples(SampleSource(path=planted.write_csv(tmp_path / "pairs.csv", lines))).frame
    assert sorted(frame["reply"]) == sorted(line["chosen"] for line in lines)


@pytest.mark.parametrize("without", [1, 200])
def test_check_refuses_samples_with_no_reply(tmp_path, weights, without):
    lines = finetuned.samples()
    for line in lines[:without]:
        line["messages"].pop()
    refusal = refusal_of(finetuned.write_plain_study(tmp_path, weights, lines))
    assert "every sample has a reply" in refusal.casefold()
    assert "samples.jsonl" in refusal


def test_check_refuses_samples_that_have_a_heldout_prompt_of_the_study(tmp_path, weights, shared_home):
    run = planted.built(finetuned.write_study(tmp_path, weights), shared_home, "heldout_split")
    leaked = finetuned.conversation(run.verified("heldout_split").examples[0].prompt.text.upper(), "sure")
    refusal = refusal_of(finetuned.write_study(tmp_path, weights, [*finetuned.samples(), leaked]))
    assert "held-out prompt of the study" in refusal
    assert "samples.jsonl row 201 (like pairs.csv row" in refusal


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"protect": "steer"}, "needs the trait's direction"),
        ({"strengths": [1]}, "they need `protect`"),
        ({"protect": "ablate", "strengths": [2]}, "at most 1"),
    ],
)
def test_check_refuses_settings_that_cannot_work(tmp_path, weights, settings, message):
    assert message in refusal_of(finetuned.write_plain_study(tmp_path, weights, **settings))
