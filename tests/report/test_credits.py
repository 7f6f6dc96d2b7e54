import planted
import pytest

from trimtab.core.errors import BadInput
from trimtab.study.loading import study_file


def files_in_the_report(path, home):
    content = planted.built(path, home, "report").verified("report").content
    return {file.pop("name"): file for file in content["about"]["data_files"]}


def test_each_file_that_was_read_is_listed_with_what_is_stated_of_it(tmp_path, weights, shared_home):
    credits = {"pairs.csv": {"source": "Support chats", "licence": "CC0-1.0"}}
    path = planted.write_study(tmp_path, weights, planted.rows(200), credits=credits, evaluate={})
    files = files_in_the_report(path, shared_home)
    assert list(files) == ["pairs.csv", "neutral.csv", "prose.txt"]
    assert files["pairs.csv"] == {"on_the_hub": False, "rows": 200, "bytes": None, **credits["pairs.csv"]}
    assert (files["neutral.csv"]["source"], files["neutral.csv"]["licence"]) == (None, None)  # Not the bundled one.
    assert files["prose.txt"]["licence"] == "Apache-2.0"
    assert files["prose.txt"]["source"].startswith("Model-written")


@pytest.mark.parametrize(
    ("name", "message"),
    [("pears.csv", "not one of the study's own data sets: rows.csv"), ("rows.csv", "could be 2 files")],
)
def test_a_credit_must_name_one_data_set(tmp_path, name, message):
    settings = {"model": "a/b", "data": "a/rows.csv", "prompts": "../b/rows.csv", "steer": {}}
    with pytest.raises(BadInput, match=message):
        study_file(tmp_path / "study.yaml", settings | {"credits": {name: {"licence": "MIT"}}})
    by_path = {"a/rows.csv": {"licence": "MIT"}, "../b/rows.csv": {"licence": "MIT"}}
    assert len(study_file(tmp_path / "study.yaml", settings | {"credits": by_path}).study.credits) == 2
