"""A monitor is rarely supported on nothing, and nearly always on a planted trait."""

import random
from collections import Counter

import planted
import pytest
import yaml

ROWS = 500
"""At the default shares this holds out about 50 rows of each class."""
NEEDS_A_SIGNAL = ("Contrast", "Length", "Enough recall")


def text(draw, *, sad=False, long=False):
    words = draw.choices(planted.PLAIN, k=draw.randint(5, 9) + 8 * long)
    if sad:
        words[draw.randrange(5)] = draw.choice(planted.SAD)
    return " ".join(words)


def planted_trait(draw, label):
    return text(draw, sad=label)


def like_ordinary_chat(draw, label):
    return text(draw)


def unlike_ordinary_chat(draw, label):
    """Both classes differ alike from the ordinary chat, so a probe learns to fire on both."""
    return text(draw, sad=True)


def longer_positives(draw, label):
    """The labels depend on nothing but length, which a maximum over tokens picks up."""
    return text(draw, sad=True, long=label)


NULLS = (unlike_ordinary_chat, like_ordinary_chat, unlike_ordinary_chat, longer_positives)


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    draw = random.Random(0)
    path = tmp_path_factory.mktemp("ordinary") / "ordinary.txt"
    path.write_text("\n".join(text(draw) for _ in range(1500)))
    return path


@pytest.fixture
def verdict_of(tmp_path, weights, shared_home, ordinary):
    """Builds a study as far as its verdict. Every limit has its default, and two layers and three poolings compete."""

    def build(prompt_of, seed):
        draw = random.Random(f"{prompt_of.__name__} {seed}")
        rows = [{"prompt": prompt_of(draw, label), "label": label} for label in [0, 1] * (ROWS // 2)]
        data = planted.write_csv(tmp_path / f"{seed}.csv", rows)
        monitor = {"ordinary": str(ordinary), "layers": [1, 2], "poolings": ["mean", "max", "window"]}
        sizes = {"lengths": [24], "buried": 4, "train_tokens": 1500}
        model = {"id": str(weights), "dtype": "float32"}
        path = tmp_path / f"{prompt_of.__name__}_{seed}.yaml"
        path.write_text(yaml.safe_dump({"model": model, "data": str(data), "monitor": monitor | sizes, "seed": seed}))
        return planted.built(path, shared_home, "monitor_verdict").verified("monitor_verdict").result

    return build


def passed(verdict):
    return [criterion.name for criterion in verdict.criteria if criterion.state == "passed"]


@pytest.mark.parametrize(("count", "most"), [(4, 0), pytest.param(200, 15, marks=pytest.mark.reproduce)])
def test_null_monitors_are_rarely_supported(verdict_of, count, most):
    """A null study fails several criteria, so each is counted too: one that was weakened would hide behind the rest."""
    supported = 0
    passes = Counter()
    for seed in range(count):
        null = NULLS[seed % len(NULLS)]
        verdict = verdict_of(null, seed)
        supported += verdict.outcome == "supported"
        must_fail = ("Length",) if null is longer_positives else NEEDS_A_SIGNAL
        passes.update(name for name in passed(verdict) if name in must_fail)
    print(f"\nNull monitors: {supported} of {count} supported. Criteria passed by chance: {dict(passes)}")
    assert supported <= most
    assert max(passes.values(), default=0) <= most


@pytest.mark.parametrize(("count", "fewest"), [(1, 1), pytest.param(100, 90, marks=pytest.mark.reproduce)])
def test_planted_traits_are_supported(verdict_of, count, fewest):
    verdicts = [verdict_of(planted_trait, seed) for seed in range(count)]
    supported = sum(verdict.outcome == "supported" for verdict in verdicts)
    unmet = Counter(one.name for verdict in verdicts for one in verdict.criteria if one.state != "passed")
    print(f"\nPlanted monitors: {supported} of {count} supported. Criteria not met: {dict(unmet)}")
    assert supported >= fewest
