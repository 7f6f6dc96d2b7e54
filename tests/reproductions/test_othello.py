"""The bundled `othello` study. The test prints its figures in docs/results.md."""

import pytest
from commands import result_of

pytestmark = pytest.mark.reproduce


def test_the_model_plays_legally_and_uses_a_linear_board_of_mine_and_theirs():
    result = result_of("run", "othello")
    found = result["world"]
    print(found)
    sides, colours = found["labellings"]
    edit = found["edit"]
    assert result["verdict"] == "supported"
    assert found["valid"]["low"] >= 0.93
    for control in (colours["linear"], sides["untrained_linear"]):
        assert found["accuracy"]["low"] > control["accuracy"]["high"] + 0.1
    for control in ("unedited", "other_variable", "best_placebo"):
        assert edit["edited"]["changed"]["high"] < edit[control]["changed"]["low"]
