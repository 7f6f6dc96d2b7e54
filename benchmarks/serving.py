"""Time the chat server with 16 clients, beside hooks around transformers' `generate` behind a lock.

It uses the small model. With `--size 8B`, it uses a random model of that size on the best device.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import usual
from large_models import CONFIGS, random_model
from measuring import SMALL, instructions
from serving_clients import tokens_and_seconds

from trimtab.backends.exact.attention import without_cudnn
from trimtab.backends.exact.decoding.rows import TokenReader
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.prepacking import prepack
from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.example import Prompt, Turns
from trimtab.methods.monitors import AlarmRule
from trimtab.model.loading import choose_device, load_weights
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.model.tokenizer_loading import load_encoder
from trimtab.pipelines import chat_server
from trimtab.serve.deployment import Deployment, ServedMonitor
from trimtab.serve.settings import ServerSettings

CLIENTS = 16


@dataclass(frozen=True)
class _Fixed:
    """A source of deployments that has only one."""

    deployment: Deployment

    def approvals(self) -> None:
        return None

    def load(self) -> Deployment:
        return self.deployment


@contextmanager
def _served(deployment: Deployment) -> Iterator[str]:
    server = chat_server.server_for(chat_server.service_for(_Fixed(deployment), ServerSettings(max_batch=CLIENTS)))
    with chat_server.bound_socket("127.0.0.1", 0, None) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def _edited_and_watched(engine: Engine, turns: Turns) -> Deployment:
    """The edit is so weak that the replies, and so the work, stay the same. The monitor is a small network."""
    layer = engine.depth // 2
    edit = Edit((Step.along(np.ones(engine.width), layer - 1, beta=1e-9),))
    sizes = [(engine.width, 100), (100, 100), (100, 20)]
    heads = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes)).requires_grad_(False).to(engine.device)
    monitor = ServedMonitor("monitor", AlarmRule(layer, "window", 8, turns, False), TokenReader(layer, heads))
    return Deployment("edited", "1", engine, edit, monitor)


def _usual_rate(model: Any, deployment: Deployment, questions: list[str], tokens: int) -> float:
    """It is spared the cost of HTTP and of streaming."""
    assert deployment.monitor
    (step,), reader, lock = deployment.edit.steps, deployment.monitor.reader, threading.Lock()

    def reply(question: str) -> int:
        ids = torch.tensor([deployment.engine.encoder.encode(Prompt(question)).ids], device=model.device)
        values = []
        with lock, ExitStack() as hooks, without_cudnn():
            usual.adding(model, step.layer, step.beta @ step.write)(hooks)
            block = model.base_model.layers[reader.layer]
            hooks.enter_context(
                block.register_forward_pre_hook(lambda _, args: values.append(reader.heads(args[0].float())))
            )
            return model.generate(ids, max_new_tokens=tokens, do_sample=False, pad_token_id=0).shape[1] - ids.shape[1]

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(reply, questions)) / (time.perf_counter() - start)


@dataclass(frozen=True)
class Rates:
    """Tokens a second."""

    usual: float
    plain: float
    """The server with no edit and no monitor."""
    watched: float
    cost: float
    """The share of the plain rate that the edit and the monitor take: the median over rounds that time both."""

    def __str__(self) -> str:
        return (
            f"{CLIENTS} clients get {self.watched:,.0f} tokens a second, and {self.usual:,.0f} from hooks behind a "
            f"lock: a ratio of {self.watched / self.usual:.1f} (target: at least 2).\n"
            f"With no edit and no monitor they get {self.plain:,.0f}. "
            f"The two cost {self.cost:.1%} (target: at most 10%)."
        )


def serving_rates(engine: Engine, model: Any, repeats: int = 9, tokens: int = 64, turns: Turns = "all") -> Rates:
    """Each client streams two replies, one after the other. The clients have a process of their own."""
    questions = instructions()[: 2 * CLIENTS]
    edited = _edited_and_watched(engine, turns)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        _served(Deployment("plain", "1", engine, ORIGINAL, None)) as plain_url,
        _served(edited) as edited_url,
    ):

        def rate(url: str) -> float:
            written, seconds = clients.submit(tokens_and_seconds, url, questions, CLIENTS, tokens).result()
            return written / seconds

        _, *rounds = [(rate(plain_url), rate(edited_url)) for _ in range(1 + repeats)]  # The first round warms up.
    _usual_rate(model, edited, questions[:1], 4)
    return Rates(
        usual=_usual_rate(model, edited, questions[: CLIENTS // 2], tokens),
        plain=statistics.median(plain for plain, _ in rounds),
        watched=statistics.median(watched for _, watched in rounds),
        cost=statistics.median(1 - watched / plain for plain, watched in rounds),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=list(CONFIGS))
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--turns", choices=["all", "user"], default="all", help="Whose turns the monitor reads.")
    arguments = parser.parse_args()
    source = locate(ModelSpec(id=SMALL, dtype=arguments.dtype))
    if arguments.size:
        config, device = CONFIGS[arguments.size](), choose_device(source.spec)
        engine = Engine(random_model(config, device), load_encoder(source), prepare=prepack)
        print(serving_rates(engine, random_model(config, device), turns=arguments.turns))
    else:
        print(serving_rates(Engine.load(source), load_weights(source).requires_grad_(False), turns=arguments.turns))


if __name__ == "__main__":
    main()
