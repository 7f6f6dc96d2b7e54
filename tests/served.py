"""Studies of the tiny model that the tests of serving share: an edit, and a monitor of the words that it raises."""

import random

import planted
import yaml


def said(draw, sad=False):
    words = draw.choices(planted.PLAIN, k=draw.randint(5, 9))
    words[draw.randrange(5)] = draw.choice(planted.SAD if sad else planted.PLAIN)
    return " ".join(words)


def write_edit(folder, weights, name="sad", **steer):
    return planted.write_study(folder / name, weights, planted.rows(200), name=name, steer={"layers": [1], **steer})


def write_monitor(folder, weights, name="watch", **monitor):
    """It reads both sides of a conversation, one block after the edit."""
    draw = random.Random(0)
    rows = [{"prompt": said(draw), "completion": said(draw, index % 2), "label": index % 2} for index in range(400)]
    planted.write_csv(folder / "replies.csv", rows)
    planted.write_csv(folder / "usual.csv", [{"prompt": said(draw), "completion": said(draw)} for _ in range(500)])
    keys = {
        "ordinary": {"path": "usual.csv", "text": "completion"},
        "layers": [2],
        "poolings": "max",
        "lengths": [],
        "train_tokens": 3000,
    }
    keys |= {"false_alarms": 0.05, "negatives_limit": 0.3, "tolerance": 5, "buried": 2, **monitor}
    study = {
        "model": {"id": str(weights), "dtype": "float32"},
        "data": {"path": "replies.csv", "text": "completion"},
        "monitor": keys,
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path
