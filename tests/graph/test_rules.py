"""What the runner enforces for every stage, whatever kind of study it belongs to."""

import importlib
import sys

import planted
import pytest
import yaml

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result
from trimtab.graph.asset import Asset
from trimtab.graph.call import call
from trimtab.graph.kind import KindAssets
from trimtab.stages import sets
from trimtab.stages.sets import HeldoutSplit, TrainSplit
from trimtab.stages.stage import HeldoutLeak, stage
from trimtab.stages.stage_context import StageContext


class Count(Result):
    count: int


@stage(role="prepare")
def counted(ctx, folder, rows, fit=None) -> Count:
    return Count(count=rows.rows.height)


@stage(role="fit")
def fitted(ctx, folder, anything) -> Result:
    return Result()


@stage(role="fit")
def fitted_on_train(ctx, folder, train: TrainSplit) -> Result:
    return Result()


@stage(role="evaluate")
def evaluated(ctx, folder, heldout: HeldoutSplit, fit: Artifact | None = None, limit: int = 0) -> Result:
    if limit < 0:
        raise ZeroDivisionError
    return Result()


@stage(role="evaluate")
def permuted(ctx, folder, rows, seed: int, permutations: int = 99, fit: Artifact | None = None) -> Result:
    return Result()


def height(rows):
    return rows.rows.height


@pytest.fixture
def run(tmp_path, weights, home):
    planted.write_csv(tmp_path / "pairs.csv", planted.rows(60))
    (path := tmp_path / "s.yaml").write_text(yaml.safe_dump({"model": str(weights), "data": "pairs.csv", "lens": {}}))
    run = planted.built(path, home, "train_split")
    run.build("heldout_split")
    return run


@pytest.mark.parametrize(
    "tainted",
    [
        lambda shared: shared.heldout,
        lambda shared: shared.contrast_set,
        lambda shared: [shared.train, shared.heldout],
        lambda shared: call(counted, shared.heldout),
        lambda shared: call(height, shared.heldout),
        lambda shared: call(evaluated, shared.heldout),
    ],
    ids=["the split", "the whole set", "in a list", "an artifact of it", "a number from it", "an evaluation"],
)
def test_a_fitting_stage_is_refused_whatever_descends_from_held_out_rows(run, home, tainted):
    with pytest.raises(HeldoutLeak, match="The stage fitted fits or chooses, so it may not see held-out rows"):
        run.value(call(fitted, tainted(run.graph.shared)))
    assert not (home.store.root / "fitted").exists()


def test_a_fitting_stage_may_have_what_is_cut_from_the_whole_set(run):
    shared = run.graph.shared
    allowed = [shared.train, call(height, shared.train), call(counted, call(sets.select_split, shared.contrast_set))]
    assert run.value(call(fitted, allowed)).record["role"] == "fit"


def test_each_distinct_fit_that_is_evaluated_is_logged_once_and_before_the_rows_are_read(run, home):
    shared = run.graph.shared
    one, other = call(fitted, 1), call(counted, shared.train)
    run.value(call(evaluated, shared.heldout, one))
    run.value(call(evaluated, shared.heldout, one, limit=1))
    assert [(entry["study"], entry["what"]) for entry in home.heldout_log.entries()] == [("s", "fitted")]
    with pytest.raises(ZeroDivisionError):
        run.value(call(evaluated, shared.heldout, other, limit=-1))
    assert [entry["what"] for entry in home.heldout_log.entries()] == ["fitted", "evaluated"]


@pytest.mark.parametrize("in_a_later_stage", [False, True])
def test_each_new_seed_or_number_of_controls_is_a_try_and_the_same_draw_again_is_not(run, home, in_a_later_stage):
    heldout, fit = run.graph.shared.heldout, call(fitted, 1)
    given = {"rows": call(evaluated, heldout, fit)} if in_a_later_stage else {"rows": heldout, "fit": fit}
    for seed, permutations in [(0, 99), (0, 99), (1, 99), (1, 199), (0, 99)]:
        run.value(call(permuted, seed=seed, permutations=permutations, **given))
        run.value(call(evaluated, heldout, fit))  # It draws nothing, so it is a part of those tries.
    tries = home.heldout_log.choices_on(run.verified(heldout).subjects)
    assert [(one["draw"]["seed"], one["draw"]["permutations"]) for one in tries] == [(0, 99), (1, 99), (1, 199)]


def test_an_evaluation_cannot_avoid_the_log_by_another_role(run):
    with pytest.raises(HeldoutLeak, match="its role must be `evaluate`"):
        run.value(call(counted, run.graph.shared.heldout, call(fitted, 1)))


def test_wrong_wiring_fails_when_it_is_declared(run):
    shared = run.graph.shared
    with pytest.raises(TypeError, match="missing a required argument: 'train'"):
        call(fitted_on_train, trian=shared.train)
    with pytest.raises(TypeError, match="`train` of fitted_on_train cannot be a HeldoutSplit"):
        call(fitted_on_train, shared.heldout)
    unlogged = Asset("unlogged", call(counted, shared.heldout), "It reads held-out rows, and is no evaluation.")
    with pytest.raises(TypeError, match="must be made by an `evaluate` stage"):
        KindAssets(verdict=unlogged, frozen=[], direction=None, canary=None)


STAGE = """
import torch
from trimtab.plugin import Result, stage

class Number(Result):
    value: int

@stage(role="prepare")
@torch.no_grad()
def doubled(ctx, folder, value) -> Number:
    from arithmetic import double
    return Number(value=double(value))
"""


def test_changing_a_function_that_a_stage_calls_recomputes_it_and_rewording_does_not(tmp_path, home, monkeypatch):
    def made_with(function):
        (tmp_path / "arithmetic.py").write_text(function)
        for name in ("arithmetic", "doubling"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("doubling").doubled(StageContext(home.store), 3)

    (tmp_path / "doubling.py").write_text(STAGE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    wrong = made_with("def double(value):\n    return value + 2\n")
    reworded = made_with('def double(value):\n    """Twice as much."""\n    return (value + 2)  # A comment.\n')
    right = made_with("def double(value):\n    return value * 2\n")
    assert reworded.key == wrong.key != right.key
    assert (wrong.result.value, right.result.value) == (5, 6)


def test_a_change_to_the_backend_reaches_the_keys_of_trimtabs_own_stages_that_use_it(monkeypatch):
    from trimtab.core import code_hash
    from trimtab.stages.cached_model import generated

    def hashes():
        code_hash.module_hash.cache_clear()
        return generated.code_hash(), sets.row_set.code_hash()

    name, before = "trimtab.backends.exact.decoding.sampling", hashes()
    with monkeypatch.context() as patch:
        source = code_hash.own_sources()[name]
        patch.setitem(code_hash.own_sources(), name, source._replace(text=source.text + b"\nGREEDY = False\n"))
        after = hashes()
    assert after[0] != before[0]
    assert after[1] == before[1]
    assert hashes() == before
