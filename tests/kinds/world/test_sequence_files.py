import json

import planted
import polars as pl
import pytest
import tiny

from trimtab.core.errors import BadInput
from trimtab.kinds.world.sample import FirstTokens, encoded
from trimtab.kinds.world.sequence_files import read_sequences
from trimtab.kinds.world.sequences import sequences_in
from trimtab.kinds.world.spec import SequenceSource
from trimtab.model.tokens import Encoder

CHANGE = {"after": 2, "variable": "lamp", "to": False, "next": ["sleep"]}
ROW = {
    "steps": ["open the door", "light the lamp"],
    "state": {"lamp": [False, True], "door": [1, None]},
    "next": [["sleep"], ["read"]],
    "changes": [CHANGE],
}


def read(path):
    return list(sequences_in(read_sequences(SequenceSource(path=path), ["state"]).frame))


def test_json_parquet_and_csv_give_the_same_sequence(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROW))
    pl.DataFrame([ROW]).write_parquet(tmp_path / "a.parquet")
    cells = {f"state.{name}": labels for name, labels in ROW["state"].items()} | ROW
    planted.write_csv(tmp_path / "a.csv", [{key: json.dumps(cell) for key, cell in cells.items() if key != "state"}])
    (sequence,) = read(tmp_path / "a.jsonl")
    assert sequence.state == {"door": ["1", None], "lamp": ["false", "true"]}
    assert sequence.changes[0].to == "false"
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.csv") == [sequence]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"steps": "open the door"}, "'steps' must be a list"),
        ({"steps": ["open", " "]}, "`steps.1`"),
        ({"state": {"lamp": [True]}}, "'state.lamp' has 1 entries for 2 steps"),
        ({"state": {"lamp": [True, ["on"]]}}, "`state.lamp.1`"),
        ({"next": [["sleep"]]}, "'next' has 1 entries"),
        ({"next": None}, "needs the steps that are valid without it"),
        ({"changes": [CHANGE | {"after": 3}]}, "there are only 2"),
        ({"changes": [CHANGE | {"variable": "fan"}]}, "the variables are door, lamp"),
        ({"changes": [CHANGE | {"to": True}]}, "one other than 'true'"),
        ({"changes": [CHANGE | {"next": ["read"]}]}, "leaves the same steps valid"),
    ],
)
def test_a_faulty_row_is_refused_with_its_number_and_the_cause(tmp_path, wrong, cause):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | wrong)}")
    with pytest.raises(BadInput, match="jsonl, row 2") as refusal:
        read(tmp_path / "a.jsonl")
    assert cause in str(refusal.value)


def test_a_step_is_read_at_its_last_token_and_predicted_by_its_first():
    encoder = Encoder(tiny.tokenizer())
    found = encoded(encoder, ["w1 w2 w3", "w4", "w5 w6"])
    assert [encoder.decode((found.tokens.ids[end],)) for end in found.ends] == ["w3", "w4", "w6"]
    assert FirstTokens(encoder).of(["w5 w6", "w5 w7", "w4"]) == set(encoder.text_ids("w5 w4"))
    with pytest.raises(BadInput, match="does not know 'lamp'"):
        encoded(encoder, ["w1", "lamp"])
