"""The solvers give scikit-learn's answers, on any device, in few batches of bounded size."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerator import DEVICE, Accelerator
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from trimtab.evaluate.probe_device import fitting_device
from trimtab.methods import probe_controls, probes, structure
from trimtab.methods.ccs import fit_ccs
from trimtab.methods.erasers import ERASERS, random_erasures
from trimtab.methods.monitors.fitting import fit_heads
from trimtab.methods.probes import BINARY, PENALTIES, PROBES, Labelled, Task, mlp, tuned, tuned_by_layer
from trimtab.methods.solvers import attention, ccs, devices, logistic
from trimtab.methods.solvers import mlp as mlp_solver

THREE = Task(tuple("abc"))
SHAPES = {"tall": (300, 20), "wide": (60, 100)}


def activations(examples, width, classes=2, seed=0):
    """Like a residual stream, they have a few strong directions, a huge coordinate and a constant one."""
    generator = np.random.default_rng(seed)
    labels = generator.permutation(examples) % classes
    causes = generator.normal(size=(examples, width)) + generator.normal(size=(classes, width))[labels] / 3
    features = (causes / np.arange(1, width + 1)) @ generator.normal(size=(width, width))
    features[:, 0] = 5000 + 100 * features[:, 0]
    features[:, 1] = 0.1
    return Labelled(features.astype(np.float32), labels)


def scikit_learns(estimator, features, targets):
    return make_pipeline(StandardScaler(), estimator).fit(features.astype(np.float64), targets)


def exact_logistic(penalty):
    return LogisticRegression(C=1 / penalty, solver="newton-cg", tol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("task", [BINARY, THREE], ids=["two classes", "three classes"])
def test_every_logistic_probe_of_a_batch_is_scikit_learns(task, shape):
    data = activations(*SHAPES[shape], len(task.names))
    layers = np.stack([data.features, np.tanh(data.features - data.features.mean(axis=0))])
    target_sets = np.stack([data.targets, data.targets[::-1]])
    penalties = [1000, 1]
    fitted = PROBES["logistic"].fit_many(layers, target_sets, task, penalties, "cpu")
    outputs = fitted.outputs(layers, "cpu")
    for layer, penalty, targets in np.ndindex(2, 2, 2):
        expected = scikit_learns(exact_logistic(penalties[penalty]), layers[layer], target_sets[targets])
        probabilities = softmax(outputs[layer, penalty, targets], axis=1)
        np.testing.assert_allclose(probabilities, expected.predict_proba(layers[layer]), atol=3e-3)

        weights = fitted.at(layer, penalty, targets).direction * expected[0].scale_
        assert np.linalg.norm(weights - expected[1].coef_) < 0.01 * np.linalg.norm(expected[1].coef_)


def test_a_rare_class_with_outlying_features_does_not_throw_the_solver_off():
    generator = np.random.default_rng(0)
    features = (generator.standard_cauchy((500, 30)) * (generator.random((500, 30)) < 0.05)).astype(np.float32)
    labels = (features[:, 0] > 0).astype(int)
    expected = scikit_learns(exact_logistic(1), features, labels).predict_proba(features)
    probe = PROBES["logistic"](features, labels, BINARY, 1)
    np.testing.assert_allclose(softmax(probe(features), axis=1), expected, atol=3e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_ridge_probe_of_a_batch_is_scikit_learns(shape):
    features = activations(*SHAPES[shape]).features
    layers = np.stack([features, features[::-1]])
    target_sets = 40 + np.random.default_rng(0).normal(size=(2, len(features), 3))
    fitted = PROBES["ridge"].fit_many(layers, target_sets, Task(tuple("xyz"), numeric=True), PENALTIES, "cpu")
    for layer, penalty, targets in np.ndindex(2, len(PENALTIES), 2):
        expected = scikit_learns(Ridge(alpha=10 * PENALTIES[penalty]), layers[layer], target_sets[targets])
        outputs = fitted.at(layer, penalty, targets)(layers[layer])
        np.testing.assert_allclose(outputs, expected.predict(layers[layer].astype(np.float64)), atol=1e-4)


def test_the_mass_mean_probe_picks_the_nearest_class_mean():
    data = activations(300, 20, classes=3)
    features = data.features[:, 2:] + 3
    predicted = PROBES["mass_mean"](features, data.targets, THREE, 1)(features).argmax(axis=1)
    assert np.array_equal(predicted, NearestCentroid().fit(features, data.targets).predict(features))


@pytest.mark.parametrize("method", ["logistic", "mass_mean"])
@pytest.mark.parametrize("seen", [[1], [0, 2]])
def test_a_class_with_no_example_is_never_predicted(method, seen):
    data = activations(60, 8, classes=len(seen))
    probe = PROBES[method](data.features[:, 2:], np.array(seen)[data.targets], THREE, 1)
    assert np.unique(probe(data.features[:, 2:]).argmax(axis=1)).tolist() == seen


@pytest.mark.parametrize("method", PROBES)
def test_constant_features_give_no_direction(method):
    probe = PROBES[method](np.full((30, 4), 0.1, np.float32), np.arange(30) % 2, BINARY, 1)
    assert not probe.direction.any()
    assert np.isfinite(probe.bias).all()


def many_layers(count):
    """The train and select rows of layers that hold more and more noise."""
    data = activations(120, 24)
    for layer in range(count):
        features = data.features + np.random.default_rng(layer).normal(scale=layer / 8, size=data.features.shape)
        yield Labelled(features[:80], data.targets[:80]), Labelled(features[80:], data.targets[80:])


def test_a_layer_gets_the_same_probe_in_a_batch_as_alone():
    for together, splits in zip(tuned_by_layer("logistic", BINARY, many_layers(4)), many_layers(4), strict=True):
        alone = tuned("logistic", BINARY, *splits)
        assert (together.penalty, together.score) == (alone.penalty, alone.score)
        np.testing.assert_allclose(together.probe.direction, alone.probe.direction, rtol=1e-3, atol=1e-4)


def fit_layers(count):
    return [fit.score for fit in tuned_by_layer("logistic", BINARY, many_layers(count), DEVICE)]


def fit_permutations(count):
    return probe_controls.permuted_scores("logistic", BINARY, *next(many_layers(1)), 10, count, 0, DEVICE)


@pytest.fixture
def eight_steps(monkeypatch):
    """Every logistic fit takes the same number of steps."""
    monkeypatch.setattr(logistic, "_MOST_STEPS", 8)
    monkeypatch.setattr(logistic, "_LEAST_GAIN", -np.inf)


@pytest.mark.usefixtures("eight_steps")
@pytest.mark.parametrize("fit", [fit_layers, fit_permutations])
def test_more_probes_take_no_more_operations_and_no_more_waits_for_the_device(fit):
    with Accelerator() as for_few:
        fit(2)
    with Accelerator() as for_many:
        assert len(fit(33)) == 33
    assert for_many.operations == for_few.operations
    two_checks, preconditioner, results = 2, 2, 4
    assert for_many.waits == two_checks + preconditioner + results


@pytest.mark.usefixtures("eight_steps")
@pytest.mark.parametrize(("fit", "count"), [(fit_layers, 12), (fit_permutations, 199)])
def test_a_smaller_budget_bounds_every_tensor_and_changes_no_score(monkeypatch, fit, count):
    with Accelerator() as whole:
        expected = fit(count)
    monkeypatch.setattr(devices, "_NUMBERS_ON_ACCELERATOR", 90_000)
    with Accelerator() as divided:
        assert fit(count) == pytest.approx(expected, abs=0.005)
    assert divided.largest <= 90_000 / 8 < whole.largest


def test_a_layer_of_100_000_wide_rows_is_fitted_alone_and_a_small_set_takes_few_batches():
    def layers_at_once(examples):
        split = Labelled(np.broadcast_to(np.float32(0), (examples, 4096)), np.zeros(examples, int))
        return probes.layers_at_once(PROBES["logistic"], BINARY, split, split, "cuda")

    assert layers_at_once(100_000) == 1
    assert layers_at_once(600) > 33 / 2


def test_the_preconditioner_saves_most_of_the_steps(monkeypatch):
    data = activations(300, 100)

    def checks():
        with Accelerator() as accelerator:
            PROBES["logistic"](data.features, data.targets, BINARY, 10, DEVICE)
        return accelerator.operations["all"]

    with_preconditioner = checks()
    monkeypatch.setattr(logistic.Preconditioner, "__call__", lambda self, gradient: gradient)
    assert with_preconditioner < checks() / 2


def monitor_heads(data, device):
    texts, labels = np.split(data.features, 20), np.arange(20) % 2 == 0
    heads = fit_heads("mass_mean", texts, labels, {"attention", "rolling_attention", "multimax"}, 3, 0, device)
    return np.concatenate([array.ravel() for array in heads.arrays().values()])


def structural_map(data, device):
    sentence = structure.Sentence("", ["w"] * 4, [0, 1, 1, 3], [0, 1, 2, 3])
    return structure.fit_structure([sentence], data.features, 2, 0, device)


FITS_IN_FLOAT32 = {
    "logistic": lambda data, device: tuned("logistic", THREE, data, data, device).probe.weights,
    "mass_mean": lambda data, device: tuned("mass_mean", THREE, data, data, device).probe.weights,
    "mlp": lambda data, device: mlp(data.features, data.targets, THREE, device)(data.features),
    "monitor": monitor_heads,
    "structure": structural_map,
}
FITS_IN_FLOAT64 = {
    "ridge": lambda data, device: PROBES["ridge"](data.features, data.targets, THREE, 1, device).weights,
    "ccs": lambda data, device: fit_ccs(*np.split(data.features[:, 2:4], 2), device).weights,
    "inlp": lambda data, device: ERASERS["inlp"](data, data, THREE, 1000, device)(data.features, device),
    "leace": lambda data, device: ERASERS["leace"](data, data, THREE, 0, device)(data.features, device),
    "random erasures": lambda data, device: random_erasures(data, THREE, 2, 3, 0, device)[-1](data.features, device),
}


@pytest.mark.parametrize("name", FITS_IN_FLOAT32 | FITS_IN_FLOAT64)
def test_a_fit_on_an_accelerator_is_the_fit_on_the_cpu(monkeypatch, name):
    for module, limit in ((mlp_solver, "_MOST_EPOCHS"), (attention, "_STEPS"), (structure, "_STEPS"), (ccs, "_STARTS")):
        monkeypatch.setattr(module, limit, 2)
    fit = (FITS_IN_FLOAT32 | FITS_IN_FLOAT64)[name]
    data = activations(60, 8, classes=3)
    with Accelerator() as accelerator:
        found = fit(data, DEVICE)
    np.testing.assert_allclose(found, fit(data, "cpu"), rtol=1e-4, atol=1e-5)
    assert accelerator.operations
    assert (torch.float64 in accelerator.dtypes) == (name in FITS_IN_FLOAT64)


@pytest.mark.parametrize("name", ["ridge", "ccs", "leace", "random erasures"])
def test_a_fit_in_float64_leaves_mps_for_the_cpu(name):
    data = activations(60, 8, classes=3)
    fit = FITS_IN_FLOAT64[name]
    np.testing.assert_array_equal(fit(data, "mps"), fit(data, "cpu"))


@pytest.mark.parametrize(
    ("models_device", "present", "expected"),
    [
        ("cuda", None, "cpu"),
        ("mps", "cuda", "cpu"),
        ("cuda:2", "cuda", "cpu"),
        ("cpu", "cuda", "cpu"),
        ("cuda:1", "cuda", "cuda:1"),
    ],
)
def test_fits_wait_for_the_models_device_or_take_the_cpu_where_it_is_missing(
    monkeypatch, models_device, present, expected
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: present and torch.device(present))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    waits = []
    ctx = SimpleNamespace(admit=lambda: waits.append(True))
    model = SimpleNamespace(result=SimpleNamespace(device=models_device))
    assert fitting_device(ctx, model) == expected
    assert len(waits) == (expected != "cpu")
