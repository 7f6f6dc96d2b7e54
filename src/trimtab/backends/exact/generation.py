"""Generate replies to many prompts under many edits."""

from collections import deque
from collections.abc import Iterator, Sequence

from trimtab.backends.exact.decoding.decoder import Decoder
from trimtab.backends.exact.decoding.planning import REFILL_SHARE, Plan, plans
from trimtab.backends.exact.decoding.rows import Request
from trimtab.backends.exact.decoding.step import stop_tokens_of
from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.gates import closed
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Reply
from trimtab.model.tokens import Tokens

_DOING = "Generating replies"
_SHARE_BEFORE_PROGRESS = 0.25


def _decoded(engine: Engine, edits: Sequence[Edit], plan: Plan) -> Iterator[tuple[Request, tuple[int, ...]]]:
    """Each request of a plan with its reply's tokens, as it ends. Waiting requests take the rows that come free."""
    decoder: Decoder[Request] = Decoder(engine, edits, plan.capacity)
    waiting = deque(plan.blocks)
    while waiting or decoder.rows_in_use:
        joining: list[Request] = []
        if decoder.free_rows >= REFILL_SHARE * plan.capacity.rows:
            while waiting and len(joining) + len(waiting[0]) <= decoder.free_rows:
                joining += waiting.popleft()
        if joining:
            decoder.join({request: request for request in joining})
        yield from decoder.advance().items()
    engine.progress.decoding = decoder.method


def _request(engine: Engine, sequence: Tokens, edit: int, new_tokens: int) -> Request:
    """A request for as much of a reply as can be written before the rotary frequencies change."""
    last_read = engine.positions.last_with_same_frequencies(len(sequence), sequence.prompt_length + new_tokens - 1)
    return Request(sequence, edit, last_read + 1 - sequence.prompt_length, engine.sampling)


def _replies(
    engine: Engine, wanted: Sequence[tuple[Tokens, int]], edits: Sequence[Edit], new_tokens: int
) -> dict[tuple[Tokens, int], Reply]:
    """What follows each sequence under the edit with that index.

    A reply that grows past a rotary limit goes on in a new request, since all its keys must be computed again.
    """
    stop_tokens = stop_tokens_of(engine)
    unfinished = {_request(engine, prompt, edit, len(prompt.reply) + new_tokens): prompt for prompt, edit in wanted}
    replies: dict[tuple[Tokens, int], Reply] = {}
    engine.progress.tell(_DOING, 0, len(wanted))
    while unfinished:
        prompt_of, unfinished = unfinished, {}
        for plan in plans(engine, list(prompt_of)):
            # The first replies to end are the few short ones, from which the time left would be far overestimated.
            first_told = min(plan.capacity.rows, _SHARE_BEFORE_PROGRESS * len(wanted))
            for request, tokens in _decoded(engine, edits, plan):
                prompt = prompt_of[request]
                written = tokens[len(prompt.reply) :]
                cut_off = tokens[-1] not in stop_tokens
                if cut_off and len(written) < new_tokens:
                    limit = len(prompt.reply) + new_tokens
                    unfinished[_request(engine, prompt.answered(tokens), request.edit, limit)] = prompt
                else:
                    replies[prompt, request.edit] = Reply(engine.encoder.reply_text(prompt, written), written, cut_off)
                if len(replies) >= first_told:
                    engine.progress.tell(_DOING, len(replies), len(wanted))
    return replies


def generate(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[Reply]]:
    """For each edit, its reply to each prompt. Tokens are the argmax of the raw logits, unless the engine samples."""
    return continue_replies(engine, [Tokens(prompt.ids, len(prompt)) for prompt in prompts], edits, new_tokens)


@retry_with_smaller_batches
def continue_replies(
    engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int
) -> list[list[Reply]]:
    """As `generate`, for prompts whose replies may have begun. Only what the model adds to them is given.

    An edit's scope and its gate take the given start of a reply for the model's own words.
    """
    engine.positions.require_room(max(map(len, prompts), default=0) + new_tokens)
    gate_closed = closed(engine, prompts, edits)
    distinct_edits = {edit.identity: edit for edit in (*edits, ORIGINAL)}
    index_of = {identity: index for index, identity in enumerate(distinct_edits)}

    # Where an edit's gate is closed, the reply is the original model's. No reply is written twice.
    table = []
    for edit, closed_on_prompt in zip(edits, gate_closed, strict=True):
        acting = [index_of[ORIGINAL.identity if is_closed else edit.identity] for is_closed in closed_on_prompt]
        table.append(list(zip(prompts, acting, strict=True)))
    wanted = list(dict.fromkeys(cell for line in table for cell in line))
    replies = _replies(engine, wanted, list(distinct_edits.values()), new_tokens)
    return [[replies[cell] for cell in line] for line in table]
