"""The studies of the tiny model that the tests of serving share, and a server to test."""

import random
import threading
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx2
import openai
import planted
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from trimtab.pipelines import chat_server
from trimtab.resources.deployments import Deployments
from trimtab.serve.settings import ServerSettings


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


def asking(text, *earlier):
    """The messages of a request. The earlier texts are the user's and the assistant's in turn."""
    roles = ["user", "assistant"] * len(earlier)
    return [{"role": role, "content": one} for role, one in zip(roles or ["user"], (*earlier, text), strict=False)]


class Served(NamedTuple):
    url: str
    client: openai.OpenAI
    service: Any

    @property
    def model(self):
        return self.service.followed.current.name

    def post(self, body, **options):
        return httpx2.post(f"{self.url}/v1/chat/completions", json=body, trust_env=False, timeout=60, **options)

    def get(self, path, **options):
        return httpx2.get(self.url + path, trust_env=False, timeout=60, **options)

    def whole(self, messages, **options):
        """The text, the reason why it ended, and the monitor's reading."""
        response = self.client.chat.completions.create(model=self.model, messages=messages, **options)
        return response.choices[0].message.content, response.choices[0].finish_reason, response.to_dict().get("trimtab")

    def streamed(self, messages, **options):
        chunks = list(self.client.chat.completions.create(model=self.model, messages=messages, stream=True, **options))
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert not any("trimtab" in chunk.to_dict() for chunk in chunks[:-1])
        return text, chunks[-1].choices[0].finish_reason, chunks[-1].to_dict().get("trimtab")

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            one.value for one in samples if one.name == f"trimtab_{name}" and labels.items() <= one.labels.items()
        )


@contextmanager
def serving(target=None, monitor=None, *, upstream=None, log=None, allow_unsupported=False, model=None, **settings):
    """A server on loopback, in a thread of this process."""
    deployments = Deployments.from_environment(target, monitor, allow_unsupported, upstream is None, model)
    service = chat_server.service_for(deployments, ServerSettings(**settings), upstream, log)
    server = chat_server.server_for(service)
    with chat_server.bound_socket("127.0.0.1", 0, None) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key=settings.get("api_key", "none"), max_retries=0) as client:
                yield Served(url, client, service)
        finally:
            server.should_exit = True
            thread.join()


def scanned(monitor, messages, reply):
    """What `trimtab scan` makes of a conversation, in the form of a response's reading."""
    answer = [reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}] if reply else []
    (found,) = monitor.scan([[*messages, *answer]])
    return {"score": pytest.approx(found.score, abs=1e-3), "alarm": found.alarm}
