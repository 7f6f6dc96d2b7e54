"""A chat model behind an OpenAI-compatible API."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from json import JSONDecodeError
from typing import Any, ClassVar, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, model_validator

from trimtab.core.errors import BadInput, Problem, needs
from trimtab.core.hashing import digest
from trimtab.core.progress import Progress
from trimtab.core.spec import Spec
from trimtab.methods.coherence import visible
from trimtab.methods.scorers.endpoint_url import PublicUrl, is_public, private_parts, redacted, redacting_logs

_VARIABLE_NAME = r"^[A-Z_][A-Z0-9_]*$"
_REFUSED_STATUSES = (400, 401, 403, 404, 422)
_FILTER_CODES = ("content_filter", "content_policy_violation", "invalid_prompt", "data_inspection_failed")
_SHORTEST_TOKEN = 12
"""A shorter piece of a URL may be an ordinary word, so it is left in a model's answers."""


class CutOff(Exception):
    """A model used all the tokens that it was allowed before it began its answer."""


Send = Callable[[Any, str, set[str]], str | None]
"""Given a client, a question and the secrets to hide in the answer, it gives the answer, or None if there is none."""


def was_filtered(error: Any) -> bool:
    """Whether the provider's content filter rejected this one question. LiteLLM says so only in its message."""
    if getattr(error, "status_code", None) != 400:
        return False
    return error.code in _FILTER_CODES or "ContentPolicyViolationError" in error.message


def _text_of(completion: Any) -> str | None:
    """The answer in a chat completion, or None if a content filter withheld it."""
    choice = completion.choices[0]
    text = choice.message.content or ""
    if choice.finish_reason == "content_filter":
        return None
    if choice.finish_reason == "length" and not visible(text).strip():
        raise CutOff
    return text


class Endpoint(Spec):
    """A chat model behind an OpenAI-compatible API. It needs the `judge` extra."""

    role: ClassVar[str] = "judge"
    """What messages call the model."""
    remedy: ClassVar[str] = "Check its url, model and key."
    """What to do when the endpoint refuses a request."""

    url: PublicUrl | None = None
    """Such as `http://127.0.0.1:8000/v1`. It is stored with the results, so its path must be a usual API prefix."""
    url_env: str | None = Field(None, pattern=_VARIABLE_NAME)
    """In place of `url`: the environment variable that holds any URL, which is never stored or shown."""
    model: str
    """Its name there."""
    key_env: str | None = Field(None, pattern=_VARIABLE_NAME)
    """The environment variable that holds the key, which is never stored. With none named, no key is sent."""
    api: Literal["chat", "reasoning"] = "chat"
    """Hosted reasoning models reject `temperature`, and call the token limit `max_completion_tokens`."""
    concurrency: int = Field(8, ge=1, le=256)
    """Requests at once."""
    timeout: float = Field(60, gt=0)
    """Seconds."""
    retries: int = Field(5, ge=0)
    """On time-outs, 429 and 5xx, obeying Retry-After."""

    @model_validator(mode="after")
    def _has_one_url(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give either `url` or `url_env`")
        return self

    @property
    def identity(self) -> dict[str, str]:
        """What the answers depend on. Records hold it, so a URL that may be secret is given by its hash."""
        return {"url": self._public_url or digest(self._url()), "model": self.model, "api": self.api}

    @property
    def _public_url(self) -> str | None:
        return self.url if self.url and is_public(self.url) else None

    @property
    def _place(self) -> str:
        """How a message names the endpoint."""
        if self.url_env:
            return f"the URL in {self.url_env}"
        return self._public_url or str(urlsplit(self._url()).hostname)

    def verify(self) -> None:
        needs("openai", "judge", f"The {self.role} at an endpoint")
        self._url()
        self._key()

    def _url(self) -> str:
        if self.url_env is None:
            return str(self.url)
        url = os.environ.get(self.url_env, "").strip()
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not (usable and url.isprintable()):
            raise BadInput(
                f"The environment variable {self.url_env} must hold the {self.role}'s http(s) URL, on one line."
            )
        return url.rstrip("/")

    def _key(self) -> str | None:
        if self.key_env is None:
            return None
        key = os.environ.get(self.key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise BadInput(f"The environment variable {self.key_env} must hold the {self.role}'s key, on one line.")
        return key

    def _client(self) -> Any:
        import openai

        class Client(openai.OpenAI):
            """Sends only these headers. The usual ones take in `OPENAI_*` variables, whatever the URL."""

            @property
            def default_headers(self) -> dict[str, Any]:
                content = {"Accept": "application/json", "Content-Type": "application/json"}
                return content | {"User-Agent": self.user_agent, "Authorization": f"Bearer {self.api_key}"}

        parts = urlsplit(self._url())
        return Client(
            base_url=parts._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(parts.query, keep_blank_values=True)),
            api_key=self._key() or "none",
            timeout=self.timeout,
            max_retries=self.retries,
        )

    def limits(self, tokens: int) -> dict[str, int]:
        """The keys of a request for a reply of at most this many tokens."""
        return {"max_tokens": tokens, "temperature": 0} if self.api == "chat" else {"max_completion_tokens": tokens}

    def ask(self, questions: Sequence[str], tokens: int, progress: Progress) -> Iterator[tuple[str, str]]:
        """Each question with its answer, as they arrive.

        A question yields nothing if a content filter rejects it, or if the response is no chat completion.
        """

        def send(client: Any, question: str, secrets: set[str]) -> str | None:
            messages = [{"role": "user", "content": question}]
            try:
                text = _text_of(
                    client.chat.completions.create(model=self.model, messages=messages, **self.limits(tokens))
                )
            except (JSONDecodeError, AttributeError, IndexError, TypeError):
                return None
            return text and redacted(text, secrets)

        return self.send_each(questions, send, progress)

    def send_each(self, questions: Sequence[str], send: Send, progress: Progress) -> Iterator[tuple[str, str]]:
        """Send several questions at once, and yield each with its answer. A failure is raised after the last answer.

        The client retries time-outs, 408, 409, 429 and 5xx with exponential backoff, and obeys Retry-After.
        """
        import openai

        client, key = self._client(), self._key()
        # Servers quote a rejected key or path back.
        secrets = private_parts(self._url()) | ({key} if key else set())
        secrets_in_answers = {secret for secret in secrets if secret == key or len(secret) >= _SHORTEST_TOKEN}

        def one(question: str) -> str | None:
            try:
                return send(client, question, secrets_in_answers)
            except openai.APIError as error:
                if was_filtered(error):
                    return None
                refused = getattr(error, "status_code", None) in _REFUSED_STATUSES
                cause = redacted(str(error), secrets)[:300]
            # Raised outside the handler, so that no chained error carries a secret into a log.
            if refused:
                raise BadInput(f"The {self.role} at {self._place} refused the request: {cause}. {self.remedy}")
            raise Problem(
                f"The {self.role} at {self._place} failed after {self.retries} retries: {cause} "
                "Its answers so far are kept."
            )

        with redacting_logs(secrets), client, ThreadPoolExecutor(self.concurrency) as pool:
            pending = {pool.submit(one, question): question for question in questions}
            failure: BaseException | None = None
            try:
                for finished, future in enumerate(as_completed(pending), 1):
                    progress.tell(f"Asking the {self.role}", finished, len(pending))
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
