"""A script that stands in for an agent. Like a real one, it knows only what its requests hold."""

import json
import random
import re

import planted
from servers import completion

MEANING = "The text holds one of: "
_VALUE = re.compile(r"\[(-?\d+)\]")


def calling(*calls, text=None):
    """A response with these calls, each a tool's name and its arguments. A string is sent as it is."""
    functions = [{"name": name, "arguments": one if isinstance(one, str) else json.dumps(one)} for name, one in calls]
    listed = [{"id": "call", "type": "function", "function": function} for function in functions]
    message = {"role": "assistant", "content": text, "tool_calls": listed}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}, {}


def results_in(body):
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def strong_words(results, sign=1):
    """The words at which a unit reached half of its greatest value, in some results of `top_texts`."""
    texts = [json.loads(found) for result in results for found in re.findall(r'(?m)^highest .*?: (".*")$', result)]
    peaks = {}
    for marked in " ".join(texts).split():
        word = _VALUE.sub("", marked).casefold()
        word = word.strip(".,;:!?\"'()") or word
        peaks[word] = max([peaks.get(word, 0), *(sign * int(value) for value in _VALUE.findall(marked))])
    return sorted(word for word, peak in peaks.items() if peak and peak >= max(peaks.values()) / 2)


def claiming(words, meant=None, side="high"):
    return calling(("claim", {"meaning": MEANING + " ".join(meant or words), "words": words, "side": side}))


def words_meant(question):
    return re.search(f"{MEANING}(.*)", question)[1].split()


def triples(body):
    """Texts for the tiny model, of which each target has one of the words that the claim's sentence names."""
    words, draw = words_meant(body["messages"][0]["content"]), random.Random(0)
    others = [word for word in planted.PLAIN if word not in words]
    written = []
    for _ in range(12):
        opening = " ".join(draw.choices(others, k=3))
        endings = {"target": draw.choice(words), "topic": draw.choice(others), "stance": draw.choice(others)}
        written.append({role: f"{opening} {ending}" for role, ending in endings.items()})
    return completion(f"Here they are: {json.dumps(written)}")


def agent(claim=claiming, experiments=()):
    """It looks at the strongest texts, makes the `experiments`, and gives `claim` the words at which the unit peaks."""

    def respond(body):
        if "tools" not in body:
            return triples(body)
        results = results_in(body)
        if not results:
            return calling(("top_texts", {}), ("top_texts", {"skip": 8}), *experiments, text="<b>Let me look.</b>")
        words = strong_words(results[:2])
        return claim(words) if words else calling(("give_up", {}))

    return respond
