"""Labelled texts for the planted model, and the studies that probe them."""

import random

import planted
import yaml

USED = planted.SAD
"""Words that write the planted concept."""
CARRIED = ["w40", "w41", "w42", "w43"]
OTHER = planted.PLAIN[:40]


def texts(*classes, count=300, seed=0):
    """Random texts, in which only the last word tells the class. Each of `classes` is a list of such words."""
    draw = random.Random(seed)
    lines = []
    for index in range(count):
        label = index % len(classes)
        words = [*draw.choices(OTHER, k=5), draw.choice(classes[label])]
        lines.append({"text": " ".join(words), "label": label})
    return lines


def write(folder, model, lines, name="probed", **keys):
    """Write a probe study, and its rows if there are `lines`. `keys` replace its settings, and None removes one."""
    folder.mkdir(exist_ok=True)
    if lines:
        planted.write_csv(folder / "rows.csv", lines)
    study = {"model": {"id": str(model), "dtype": "float32"}, "data": "rows.csv", "probe": {}, **keys}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({key: value for key, value in study.items() if value is not None}))
    return path


def built(path, home, asset):
    """The artifact of one of a study's assets."""
    return planted.built(path, home, asset).verified(asset)
