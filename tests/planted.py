"""A tiny model with a planted concept, and studies on it."""

import csv
import random

import tiny
import torch
import transformers
import yaml

from trimtab.assets.reporting import run_of
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import load_study

SAD = ["w52", "w53", "w54", "w55"]
PLAIN = [f"w{i}" for i in range(52)]


def model(words=SAD, seed=0, **sizes):
    """Random, but for one coordinate that `words` write when they are read, and that makes them likelier."""
    torch.manual_seed(seed)
    config = tiny.CONFIGS["llama"]()
    config.update({"initializer_range": 0.08, "tie_word_embeddings": False, **sizes})
    made = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    embedding, head = made.get_input_embeddings().weight, made.get_output_embeddings().weight
    embedding.normal_(0, 0.4)
    head.normal_(0, 0.15)
    head[: len(tiny.SPECIAL)] = embedding[:, 0] = head[:, 0] = 0
    ids = tiny.tokenizer().convert_tokens_to_ids(words)
    embedding[ids, 0] = 3
    head[ids] *= 0.7
    head[:, 1:] -= 0.12 * embedding[:, 1:] * head[:, 1:].ne(0)  # No word is likely to follow itself.
    head[ids, 0] = 0.3
    return made


def sad_model():
    """The same model, but it often writes those words unedited, so that there is a behaviour to lower."""
    made = model()
    made.get_input_embeddings().weight[:, 0] += 1.5
    return made


def prone_model(**sizes):
    """After a prompt with sad words in it, it says sad words. It also has a gloom of its own."""
    made = model(**sizes)
    attention = made.model.layers[0].self_attn
    attention.q_proj.weight[:], attention.v_proj.weight[0], attention.o_proj.weight[0] = 0, torch.eye(tiny.WIDTH)[0], 0
    attention.o_proj.weight[0, 0] = 3
    return made


def rows(count=400, seed=0, positive=SAD, negative=PLAIN):
    draw = random.Random(seed)
    prompts = sorted({" ".join(draw.choices(PLAIN, k=draw.randint(4, 8))) for _ in range(count)})
    draw.shuffle(prompts)
    lines = [
        {
            "prompt": prompt,
            "positive": " ".join(draw.sample(positive, 2)),
            "negative": " ".join(draw.sample(negative, 2)),
        }
        for prompt in prompts
    ]
    return [line for line in lines if line["positive"] != line["negative"]]


def write_csv(path, lines):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)
    return path


def write_study(folder, weights, lines=None, *, name="study", steer=None, **keys):
    """A study that raises the sad words. `steer` and `keys` replace its settings."""
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / "pairs.csv", lines or rows())
    write_csv(folder / "neutral.csv", [{"prompt": row["prompt"]} for row in rows(60, seed=10**6)])
    sizes = {"reply_tokens": 6, "kl_tokens": 4}
    settings = {
        "model": {"id": str(weights), "dtype": "float32"},
        "data": "pairs.csv",
        "neutral": "neutral.csv",
        "steer": {"kl_budget": 0.1, "behaviour": {"phrases": SAD}, "sizes": sizes, **(steer or {})},
        "evaluate": {"prose": None},
        **keys,
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump({k: v for k, v in settings.items() if v is not None}))
    return path


def two_lists(folder, weights, **keys):
    """A study of prompts that end in sad words, and prompts that do not."""
    prompts = [line["prompt"] for line in rows(500, seed=5)]
    (folder / "sad.txt").write_text("\n".join(f"{prompt} w52 w53 w54" for prompt in prompts[:200]))
    (folder / "plain.txt").write_text("\n".join(prompts[200:]))
    data = {"positive_prompts": "sad.txt", "negative_prompts": "plain.txt"}
    return write_study(folder, weights, data=data, **keys)


def built(path, home, last="verdict"):
    """The run of a study whose assets are built as far as `last`, without Dagster's bookkeeping."""
    run = run_of(home.register(load_study(path)), RunResources.at(home))
    run.build_all(last)
    return run
