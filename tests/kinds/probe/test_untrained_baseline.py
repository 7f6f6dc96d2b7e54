"""A probe's untrained baseline never needs more memory than the model itself."""

import shutil
import weakref

import planted
import pytest
import yaml

from trimtab.backends.exact.engine import Engine

PAIRS = [(first, second) for first in planted.PLAIN[:10] for second in planted.PLAIN[10:20]]


@pytest.fixture
def most_models_at_once(monkeypatch):
    """A function that gives the largest number of models whose weights have been in memory together."""
    matrices, counts, make = [], [], Engine.__init__

    def counted(engine, model, *args):
        matrices.append(weakref.ref(model.model.layers[-1].mlp.down_proj.weight))
        counts.append(sum(weight() is not None for weight in matrices))
        make(engine, model, *args)

    monkeypatch.setattr(Engine, "__init__", counted)
    return lambda: max(counts)


def verdict(folder, home, weights, **keys):
    lines = [{"text": f"{a} {b} {planted.SAD[0] if i % 2 else b}", "label": i % 2} for i, (a, b) in enumerate(PAIRS)]
    planted.write_csv(folder / "rows.csv", lines)
    study = {"model": {"id": str(weights), "dtype": "float32", **keys}, "data": "rows.csv", "probe": {"layers": [2]}}
    (path := folder / "probed.yaml").write_text(yaml.safe_dump(study))
    return planted.built(path, home, "probe_verdict").verified("probe_verdict").result


def test_the_untrained_model_takes_the_trained_ones_place(tmp_path, home, weights, most_models_at_once):
    own_weights = shutil.copytree(weights, tmp_path / "model")  # Other tests' engines may still hold `weights`.
    found = verdict(tmp_path, home, own_weights)
    assert found.baselines[-1].name == "an untrained model"
    assert most_models_at_once() == 1


def test_a_model_that_is_spread_over_devices_has_no_untrained_baseline(tmp_path, home, weights):
    found = verdict(tmp_path, home, weights, device_map={"": "cpu"})
    assert [one.name for one in found.baselines] == ["the text alone", "the mean embedding"]
    assert "not compared with one on an untrained model" in found.remarks[-1]
