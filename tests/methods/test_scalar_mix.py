import numpy as np

from trimtab.methods.solvers.scalar_mix import fit_mix, mix_weights, predict

TRAIN = 1500


def fitted(features, targets, device, weights=None):
    weights = np.ones(targets.shape) if weights is None else weights
    train = features[:, :TRAIN], targets[:, :TRAIN], weights[:, :TRAIN]
    return fit_mix(*train, classes=2, hidden=16, epochs=12, seed=0, device=str(device))


def noise(layers):
    return np.random.default_rng(0).standard_normal((layers, TRAIN + 500, 4)).astype(np.float16)


def test_each_fit_puts_its_weight_on_the_layer_that_holds_its_label(device):
    features = noise(5)
    linear = features[1, :, 0] > 0
    only_of_a_pair = features[3, :, 0] * features[3, :, 2] > 0
    targets = np.stack([linear, only_of_a_pair]).astype(int)
    probes = fitted(features, targets, device)
    assert (mix_weights(probes)[[0, 1], [1, 3]] > 0.7).all()
    assert ((predict(probes, features[:, TRAIN:], str(device)) == targets[:, TRAIN:]).mean(axis=1) > 0.9).all()


def test_an_example_counts_as_much_as_its_weight(device):
    features = noise(1)
    is_flipped = np.arange(features.shape[1]) % 2 == 0
    targets = np.tile((features[0, :, 0] > 0) ^ is_flipped, (2, 1)).astype(int)
    probes = fitted(features, targets, device, weights=np.stack([~is_flipped, is_flipped]).astype(float))
    follows_the_sign = (predict(probes, features, str(device)) == (features[0, :, 0] > 0)).mean(axis=1)
    assert follows_the_sign[0] > 0.95
    assert follows_the_sign[1] < 0.05
