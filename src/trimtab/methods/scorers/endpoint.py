"""A chat model behind an OpenAI-compatible API."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from json import JSONDecodeError
from typing import Any, Literal

from pydantic import Field

from trimtab.core.errors import BadInput, Problem, needs
from trimtab.core.progress import Meter
from trimtab.core.spec import PlainUrl, Spec


class Endpoint(Spec):
    """A chat model behind an OpenAI-compatible API. It needs the `judge` extra."""

    url: PlainUrl
    """Such as `http://127.0.0.1:8000/v1`."""
    model: str
    """Its name there."""
    key_env: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the key, which is never stored. With none named, no key is sent."""
    api: Literal["chat", "reasoning"] = "chat"
    """Hosted reasoning models reject `temperature`, and call the token limit `max_completion_tokens`."""
    concurrency: int = Field(8, ge=1, le=256)
    """Requests at once."""
    timeout: float = Field(60, gt=0)
    """Seconds."""
    retries: int = Field(5, ge=0)
    """On time-outs, 429 and 5xx, obeying Retry-After."""

    @property
    def identity(self) -> dict[str, str]:
        return {"url": self.url, "model": self.model, "api": self.api}

    def verify(self) -> None:
        needs("openai", "judge", "A judge at an endpoint")
        self._key()

    def _key(self) -> str | None:
        if self.key_env is None:
            return None
        key = os.environ.get(self.key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise BadInput(f"The environment variable {self.key_env} must hold the judge's key, on one line.")
        return key

    def ask(self, questions: Sequence[str], tokens: int, meter: Meter) -> Iterator[tuple[str, str]]:
        """Each question with its answer, as they arrive. A response that is no chat completion yields nothing.

        The client retries time-outs, 408, 409, 429 and 5xx with exponential backoff, and obeys Retry-After.
        """
        import openai

        key = self._key()
        # The client would otherwise take OpenAI's own key and account from the environment, whatever the URL.
        withheld: Any = {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
        client = openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            timeout=self.timeout,
            max_retries=self.retries,
            default_headers=withheld,
        )
        limits: Any = (
            {"max_tokens": tokens, "temperature": 0} if self.api == "chat" else {"max_completion_tokens": tokens}
        )

        def scrubbed(text: str) -> str:  # Servers quote a rejected key back.
            return text.replace(key, "[key]") if key else text

        def one(question: str) -> str | None:
            try:
                messages: Any = [{"role": "user", "content": question}]
                answer = client.chat.completions.create(model=self.model, messages=messages, **limits)
                return scrubbed(answer.choices[0].message.content or "")
            except (JSONDecodeError, AttributeError, IndexError, TypeError):
                return None
            except openai.APIError as error:
                refused = getattr(error, "status_code", None) in (400, 401, 403, 404, 422)
                cause = scrubbed(str(error))[:300]
            # Raised outside the handler, so that no chained error carries the key into a log.
            if refused:
                raise BadInput(f"The judge at {self.url} refused the request: {cause}. Check its url, model and key.")
            raise Problem(
                f"The judge at {self.url} failed after {self.retries} retries: {cause} Its answers so far are kept."
            )

        with client, ThreadPoolExecutor(self.concurrency) as pool:
            pending = {pool.submit(one, question): question for question in questions}
            failure: BaseException | None = None
            try:
                for finished, future in enumerate(as_completed(pending), 1):
                    meter.tell("Asking the judge", finished, len(pending))
                    if future.cancelled():
                        continue
                    if error := future.exception():
                        failure = failure or error
                        for other in pending:
                            other.cancel()
                    elif (answer := future.result()) is not None:
                        yield pending[future], answer
            finally:
                pool.shutdown(cancel_futures=True)
            if failure:
                raise failure
