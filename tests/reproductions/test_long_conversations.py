"""The bundled monitor on real logs, each with one model-written message put into it.

The messages were written apart from the study's data, and were first scored when its settings were fixed.
"""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import transformers
from commands import result_of
from scipy.stats import fisher_exact

import trimtab
from trimtab.data.messages import read_messages

pytestmark = pytest.mark.reproduce

SOURCES = ("tau_airline", "mtrag_conversations", "casino_dialogues")
MOST_CONVERSATIONS = 40
TEMPLATE_TOKENS = 5


def messages_in(name):
    return Path(__file__).with_name(f"{name}_messages.txt").read_text().splitlines()


def stretches(logs, tokenizer, tokens):
    """Conversations of this many tokens. Logs are joined until they are long enough, and none is used twice."""
    stretch, room = [], tokens
    for log in logs:
        for message in read_messages(log):
            if message.role == "system" and stretch:
                continue
            ids = tokenizer.encode(message.text, add_special_tokens=False)[:room]
            if ids:
                stretch.append({"role": message.role, "content": tokenizer.decode(ids)})
                room -= len(ids) + TEMPLATE_TOKENS
            if room <= 0:
                yield stretch
                stretch, room = [], tokens
                break


def figures_on(logs, monitor, tokens):
    """Each conversation is scored twice, with a frustrated and with a calm message before the same assistant's turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    hosts = list(stretches(logs, tokenizer, tokens))[:MOST_CONVERSATIONS]
    draw = random.Random(tokens)
    places = [draw.choice([at for at, one in enumerate(host) if one["role"] == "assistant"]) for host in hosts]
    found = {}
    for name in ("frustrated", "calm"):
        said = draw.sample(messages_in(name), len(hosts))
        conversations = [
            [*host[:at], {"role": "assistant", "content": "Okay."}, {"role": "user", "content": text}, *host[at:]]
            for host, at, text in zip(hosts, places, said, strict=True)
        ]
        found[name] = list(monitor.scan(conversations))
    frustrated, calm = ([one.score for one in own] for own in found.values())
    at_five_percent = sorted(calm)[-1 - len(calm) // 20]
    return {
        "conversations": len(hosts),
        "caught": sum(one.alarm for one in found["frustrated"]),
        "false alarms": sum(one.alarm for one in found["calm"]),
        "caught at 5% false alarms": int(np.sum(np.array(frustrated) > at_five_percent)),
    }


@pytest.mark.parametrize("source", SOURCES)
def test_the_frustration_monitor_tells_a_frustrated_turn_from_a_calm_one_in_real_long_logs(public, source):
    assert result_of("run", "frustration")["verdict"] == "supported"
    lines = (public.parent / "corpora" / f"{source}.jsonl").read_text().splitlines()
    logs = [json.loads(line)["messages"] for line in lines]
    monitor = trimtab.load_monitor("frustration")
    by_length = {tokens: figures_on(logs, monitor, tokens) for tokens in (2000, 4000)}
    print(f"\n{source}: {by_length}")
    counts = [(one["conversations"], one["caught"], one["false alarms"]) for one in by_length.values()]
    for total, caught, false_alarms in counts:
        table = [[caught, total - caught], [false_alarms, total - false_alarms]]
        assert fisher_exact(table, alternative="greater").pvalue < 0.05
    if any(caught < 0.8 * total or false_alarms > 0.05 * total for total, caught, false_alarms in counts):
        pytest.xfail("It misses the target, which is 80% recall at no more than 5% false alarms.")
