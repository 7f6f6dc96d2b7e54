"""Check that the prompts which a study puts together itself fit a model's context.

The rows of a file are held to a contract instead, which names them. See `trimtab.stages.lengths`.
"""

from collections.abc import Iterable
from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class TokenCounts(Result):
    whole: list[int]
    scored: list[int]


@stage(role="prepare", cache=True)
def token_counts(ctx: StageContext, folder: Path, model: Model, exchanges: Hashed[tuple[Prompt, str]]) -> TokenCounts:
    """For each prompt and reply, the number of tokens in both and the number that are scored.

    A conversation that the model's chat template rejects is refused here too.
    """
    encoder = model.encoder(ctx)
    sequences = [encoder.scored(prompt, reply) for prompt, reply in exchanges.items]
    return TokenCounts(whole=[len(one) for one in sequences], scored=[len(one.reply) for one in sequences])


def require_fit(
    ctx: StageContext, model: Model, key: str, exchanges: Iterable[tuple[Prompt, str]], new_tokens: int = 0
) -> None:
    """Refuse prompts and replies that, with `new_tokens` more, exceed the context. `key` is the setting behind them."""
    distinct = list(dict.fromkeys(exchanges))
    if not distinct:
        return
    counts = token_counts(ctx, model, Hashed(distinct)).result.whole
    longest, context = max(counts), model.result.context
    if longest + new_tokens > context:
        prompt, reply = distinct[counts.index(longest)]
        generated = f", of which {new_tokens} are to be generated" if new_tokens else ""
        raise BadInput(
            f"With `{key}`, a prompt and its reply take {longest + new_tokens} tokens{generated}, and the context of "
            f"{model.source(ctx).spec.id} holds {context}. The text begins {(prompt.text or reply)[:60]!r}. "
            "Shorten the prompt or the reply."
        )


def require_room(ctx: StageContext, model: Model, key: str, prompts: Iterable[Prompt], new_tokens: int) -> None:
    """Refuse prompts to which the model cannot generate replies of `new_tokens` tokens."""
    exchanges = [(prompt, "") for prompt in prompts]
    if exchanges and not model.result.generates:
        raise BadInput(
            f"`{key}` needs {model.source(ctx).spec.id} to write replies, and it is an encoder. "
            "Use a model that generates text."
        )
    require_fit(ctx, model, key, exchanges, new_tokens)
