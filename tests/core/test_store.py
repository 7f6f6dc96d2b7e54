import errno
import os

import pytest

from trimtab.core.artifact import Artifact
from trimtab.core.errors import Damaged, Problem
from trimtab.core.files import sealed, unsealed
from trimtab.core.result import Result
from trimtab.core.storage import Storage
from trimtab.core.store import Store
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

BUILT = []


@stage(role="prepare")
def note(ctx, folder, text) -> Result:
    BUILT.append(text)
    (folder / "note.txt").write_text(text)
    if text == "too much":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return Result()


def test_every_byte_of_a_sealed_record_counts():
    content = sealed({"a": [1.5, "é"], "b": None})
    assert unsealed(content, "x") == {"a": [1.5, "é"], "b": None}
    for at in range(len(content)):
        for byte in {content[at] ^ 1, ord("\t")}:
            with pytest.raises(Damaged):
                unsealed(content[:at] + bytes([byte]) + content[at + 1 :], "x")


def test_a_record_from_a_later_trimtab_asks_for_an_upgrade():
    with pytest.raises(Problem, match="Upgrade trimtab"):
        unsealed(sealed({"format": 99}), "x")


@pytest.mark.parametrize("file", ["note.txt", "facts.json", "record.json"])
def test_a_damaged_artifact_is_made_again(home, file):
    made = note(StageContext(home.store), "hello")
    (made.folder / file).write_bytes((made.folder / file).read_bytes()[:-1])
    assert home.store.find(Artifact, made.reference.place) is None
    assert note(StageContext(home.store), "hello").identity == made.identity
    assert (made.folder / "note.txt").read_text() == "hello"


def test_a_full_disk_is_named_and_leaves_nothing_half_written(home):
    with pytest.raises(Problem, match="is full"):
        note(StageContext(home.store), "too much")
    assert home.store.storage.sizes() == {}


def test_machines_that_share_a_store_share_the_work(tmp_path):
    one, other = (StageContext(Store(tmp_path / name, Storage.at(f"memory://{tmp_path.name}"))) for name in "ab")
    note(one, "shared")
    assert (note(other, "shared").folder / "note.txt").read_text() == "shared"
    assert BUILT.count("shared") == 1
