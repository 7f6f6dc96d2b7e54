"""Clients that stream replies from a chat server, for `serving.py` to run in a process of their own."""

import asyncio
import time

import openai


async def _streamed(url: str, questions: list[str], clients: int, tokens: int) -> tuple[int, float]:
    waiting = iter(questions)

    async def ask_in_turn(client: openai.AsyncOpenAI, model: str) -> int:
        written = 0
        for question in waiting:
            chunks = await client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": question}],
                max_tokens=tokens,
                stream=True,
                stream_options={"include_usage": True},
            )
            written += sum([chunk.usage.completion_tokens async for chunk in chunks if chunk.usage])
        return written

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        (model,) = (await client.models.list()).data
        start = time.perf_counter()
        written = await asyncio.gather(*(ask_in_turn(client, model.id) for _ in range(clients)))
        return sum(written), time.perf_counter() - start


def tokens_and_seconds(url: str, questions: list[str], clients: int, tokens: int) -> tuple[int, float]:
    """How many tokens the replies to all the questions have, and how long they take."""
    return asyncio.run(_streamed(url, questions, clients, tokens))
