"""Shards are made side by side, while the model's work stays in the main thread."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.stages.overlapping import overlapped
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import NotBuilt, StageContext

STEPS = SimpleNamespace()
"""What each test's shards do `in_model` and while `writing`, given their number."""


class Numbered(Result):
    number: int


@stage(role="prepare")
def numbered_shard(ctx: StageContext, folder: Path, number: int) -> Numbered:
    ctx.in_main_thread(lambda: STEPS.in_model(number))
    STEPS.writing(number)
    return Numbered(number=number)


@pytest.fixture
def ctx(home):
    STEPS.in_model = STEPS.writing = lambda number: None
    return StageContext(home.store)


def made(ctx, count=8):
    return overlapped(ctx, numbered_shard, [(number,) for number in range(count)], "Numbering")


def test_a_shard_is_written_while_the_main_thread_runs_the_model_on_another(ctx):
    threads, second_has_run, overlaps = set(), threading.Event(), []

    def in_model(number):
        threads.add(threading.current_thread())
        if number == 1:
            second_has_run.set()

    STEPS.in_model = in_model
    STEPS.writing = lambda number: overlaps.append(number > 0 or second_has_run.wait(30))
    with ctx.tracing() as traced:
        shards = made(ctx)
    assert overlaps == [True] * 8
    assert threads == {threading.current_thread()}
    assert [shard.result.number for shard in shards] == list(range(8))
    assert list(traced.values()) == shards


@pytest.mark.parametrize(("step", "error"), [("in_model", KeyboardInterrupt), ("writing", BadInput)])
def test_an_error_arrives_as_it_is_and_no_thread_is_left(ctx, step, error):
    def failing(number):
        if number == 2:
            raise error("the third")

    setattr(STEPS, step, failing)
    before = set(threading.enumerate())
    with pytest.raises(error, match="the third"):
        made(ctx)
    assert set(threading.enumerate()) <= before


def test_a_model_is_admitted_and_loaded_once_in_the_main_thread_and_not_for_cached_shards(ctx):
    calls, source = [], SimpleNamespace(spec="spec")
    ctx.admit = lambda: calls.append(("admit", threading.current_thread()))

    def load(source):
        calls.append(("load", threading.current_thread()))

    def needing_a_model(ctx: StageContext, folder: Path, number: int) -> Numbered:
        ctx.loaded(source, load)
        return Numbered(number=number)

    shard = stage(role="prepare")(needing_a_model)
    for context in (ctx, StageContext(ctx.store, admit=ctx.admit)):
        overlapped(context, shard, [(number,) for number in range(8)], "Loading")
        assert calls == [("admit", threading.current_thread()), ("load", threading.current_thread())]


def test_a_context_that_may_not_build_builds_no_shard(ctx):
    with ctx.building(False), pytest.raises(NotBuilt):
        made(ctx)
