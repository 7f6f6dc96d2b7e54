"""Ten minutes of rough traffic against the real command. The tiny model answers quickly, so a leak would add up."""

import asyncio
import os
import random
import re
import subprocess
import time
from collections import Counter
from contextlib import suppress

import httpx2
import numpy as np
import openai
import polars as pl
import psutil
import pytest
import served
from commands import TRIMTAB, result_of, started
from served import asking

pytestmark = pytest.mark.reproduce

SECONDS = float(os.environ.get("TRIMTAB_LOAD_SECONDS", 600))
ALIAS = "models:/loaded@approved"
MALFORMED = [b"{", b'{"messages": 3}', b'{"messages": [{"role": "user"}], "n": 4}', b"\xff" * 100, b" " * (2**20 + 1)]


def request_of(draw):
    turns = [served.said(draw) for _ in range(draw.choice([1, 3, 7]))]
    sampling = draw.choice([{}, {"temperature": 1.0}, {"stop": ["w52"]}])
    return {"model": "loaded", "messages": asking(*turns), "max_tokens": draw.randint(1, 50), **sampling}


async def patient_client(url, draw, until, counts):
    """Any error but a full queue ends the test."""
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client:
        while time.monotonic() < until:
            try:
                streams = draw.random() < 0.5
                answer = await client.chat.completions.create(**request_of(draw), stream=streams)
            except openai.RateLimitError:
                counts["refused"] += 1
                await asyncio.sleep(0.2)
                continue
            last = [chunk async for chunk in answer][-1] if streams else answer
            assert last.choices[0].finish_reason in ("stop", "length")
            assert isinstance(last.trimtab["score"], float)
            counts[last.system_fingerprint] += 1


async def rough_client(url, draw, until, counts):
    """It leaves before or during its replies, and sends what the server must refuse."""
    async with httpx2.AsyncClient(
        base_url=url, trust_env=False, headers={"content-type": "application/json"}
    ) as client:
        while time.monotonic() < until:
            with suppress(TimeoutError):
                async with asyncio.timeout(draw.uniform(0.001, 0.1)):
                    await client.post("chat/completions", json=request_of(draw) | {"stream": draw.random() < 0.5})
            with suppress(httpx2.TransportError):  # A server may hang up on a body that it has refused.
                refused = await client.post("chat/completions", content=draw.choice(MALFORMED))
                assert refused.status_code in (400, 413, 429)
                counts["malformed"] += 1
            await asyncio.sleep(0.1)


async def under_load(url, process, change_the_alias):
    until, counts, memory = time.monotonic() + SECONDS, Counter(), []

    async def measure():
        while time.monotonic() < until:
            memory.append(process.memory_info().rss / 2**20)
            await asyncio.sleep(SECONDS / 200)

    async def change_halfway():
        await asyncio.sleep(SECONDS / 2)
        await asyncio.to_thread(change_the_alias)

    kinds = [patient_client] * 24 + [rough_client] * 4
    clients = [kind(url, random.Random(seed), until, counts) for seed, kind in enumerate(kinds)]
    await asyncio.gather(measure(), change_halfway(), *clients)
    return counts, memory


def test_every_accepted_request_is_answered_and_memory_stays_flat(served_home, results, weights, tmp_path):
    def run_and_test(budget):
        result_of("run", served.write_edit(results["folder"], weights, "loaded", layers=[3], kl_budget=budget))
        result_of("retest", "watch", "--edit", "loaded")

    def promote():
        subprocess.run([TRIMTAB, "promote", "loaded", "--why", "good"], check=True, capture_output=True)

    run_and_test(0.1)
    promote()
    log, limits = tmp_path / "served.jsonl", ["--max-batch", 16, "--max-queue", 8]
    arguments = ["serve", ALIAS, "--monitor", "watch", "--port", 0, "--log", log, *limits]
    with (
        (tmp_path / "errors").open("w") as errors,
        started(TRIMTAB, *arguments, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        url = process.stdout.readline().split()[-1]
        run_and_test(0.15)
        counts, memory = asyncio.run(under_load(url, psutil.Process(process.pid), promote))
        time.sleep(1)
        metrics = httpx2.get(url.replace("/v1", "/metrics"), trust_env=False).text

    outcomes = Counter(pl.read_ndjson(log)["outcome"])
    answered = [count for name, count in counts.items() if name.startswith("models:/")]
    early, late = np.median(memory[20:40]), np.median(memory[-20:])
    print(f"\n{dict(counts)}\n{dict(outcomes)}\nMemory: {early:.1f} MiB in the second minute, {late:.1f} in the last")
    assert len(answered) == 2
    assert outcomes.keys() == {"stop", "length", "disconnected"}
    assert outcomes["stop"] + outcomes["length"] >= sum(answered)
    assert re.findall(r"^trimtab_(?:requests_in_flight|rows_in_use) (.*)", metrics, re.M) == ["0.0", "0.0"]
    assert "Traceback" not in (tmp_path / "errors").read_text()
    assert late <= 1.02 * early
