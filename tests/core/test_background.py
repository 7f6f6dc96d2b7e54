"""Work in other threads gives the results and errors that it would give in this one."""

import sys
import threading

import pytest

from trimtab.core import background
from trimtab.core.background import map_one_ahead, map_while_importing, needing_later


def test_the_next_item_is_worked_on_while_a_result_is_used_and_no_later_one_is_taken():
    items, has_begun = iter(range(5)), [threading.Event() for _ in range(5)]
    results = map_one_ahead(lambda item: has_begun[item].set() or item, items)
    assert next(results) == 0
    assert has_begun[1].wait(30)
    assert next(items) == 2
    assert list(results) == [1, 3, 4]


@pytest.mark.parametrize(
    ("function", "items"), [(lambda item: 2 // item, [1, 2, 0, 1]), (int, (2 // item for item in [1, 2, 0, 1]))]
)
def test_an_error_of_the_function_or_the_items_comes_after_the_earlier_results(function, items):
    results = map_one_ahead(function, items)
    assert [next(results), next(results)] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a module whose import sets `background.was_imported`."""
    (tmp_path / "needed_later.py").write_text("from trimtab.core import background\nbackground.was_imported.set()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(background, "was_imported", threading.Event(), raising=False)
    yield "needed_later"
    sys.modules.pop("needed_later", None)


def test_a_long_wait_is_spent_on_imports_even_if_one_fails(module, monkeypatch):
    monkeypatch.setattr(background, "_SHORT_WAIT_SECONDS", 0)
    with needing_later("there_is_no_such_module", module):
        assert map_while_importing(background.was_imported.wait, [30, 30]) == [True, True]


def test_a_short_wait_imports_nothing(module, monkeypatch):
    monkeypatch.setattr(background, "_SHORT_WAIT_SECONDS", 30)
    with needing_later(module):
        assert map_while_importing(abs, [-1, -2]) == [1, 2]
    assert module not in sys.modules
