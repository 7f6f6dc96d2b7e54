"""Generate replies to many prompts under many edits, in batches that fit the device."""

from collections.abc import Sequence
from itertools import groupby, product

from trimtab.backends.exact.attention import without_cudnn
from trimtab.backends.exact.decoding import decode, stop_tokens_of
from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.gates import closed
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Reply
from trimtab.model.tokens import Tokens


def _rows_that_fit(engine: Engine, prompt_length: int, new_tokens: int) -> int:
    """How many rows of this length the memory that is set aside for the key-value cache holds."""
    config = engine.config
    length = prompt_length + new_tokens
    head_size = getattr(config, "head_dim", None) or engine.width // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    values_per_row = length * 2 * engine.depth * heads * head_size
    crosses_rotary_limit = engine.positions.frequencies(prompt_length) != engine.positions.frequencies(length - 1)
    if crosses_rotary_limit or not engine.packs(length):
        # Padded rows are all read in one pass, in which an MLP holds three values for each neuron and token.
        neurons = getattr(config, "intermediate_size", None) or 4 * engine.width
        tokens_in_one_pass = length if crosses_rotary_limit else prompt_length
        values_per_row += tokens_in_one_pass * 3 * neurons
    rows = engine.limits.cache_bytes // (values_per_row * engine.dtype.itemsize)
    return max(1, min(rows, engine.limits.batch_tokens))


def _batches(engine: Engine, prompts: Sequence[Tokens], edits: int, new_tokens: int) -> list[tuple[list[int], range]]:
    """The prompts and the edits of each batch, by their indices. Prompts of similar length go together."""

    def group_of(index: int) -> tuple[int, int | None]:
        return engine.positions.generation_group(len(prompts[index]), new_tokens)

    longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    batches = []
    for _, group in groupby(longest_first, group_of):
        waiting = list(group)
        while waiting:
            rows = _rows_that_fit(engine, len(prompts[waiting[0]]), new_tokens)
            count = max(1, rows // edits)
            for first_edit in range(0, edits, rows):
                batches.append((waiting[:count], range(first_edit, min(first_edit + rows, edits))))
            waiting = waiting[count:]
    return batches


@retry_with_smaller_batches
def generate(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[Reply]]:
    """For each edit, its reply to each prompt. Tokens are the argmax of the raw logits, unless the engine samples."""
    gate_closed = closed(engine, prompts, edits)
    to_run = [*edits, ORIGINAL] if gate_closed.any() else edits
    batches = _batches(engine, prompts, len(to_run), new_tokens)
    stop_tokens = set(stop_tokens_of(engine).tolist())
    replies: list[dict[int, Reply]] = [{} for _ in to_run]
    for prompt_indices, edit_indices in engine.progress.track(batches, "Generating replies"):
        batch_prompts = [prompts[index] for index in prompt_indices]
        batch_edits = [to_run[index] for index in edit_indices]
        with without_cudnn():
            decoded = decode(engine, batch_prompts, batch_edits, new_tokens)
        for (edit, prompt), tokens in zip(product(edit_indices, prompt_indices), map(tuple, decoded), strict=True):
            text = engine.encoder.reply_text(prompts[prompt], tokens)
            replies[edit][prompt] = Reply(text, tokens, cut_off=tokens[-1] not in stop_tokens)

    for edit, prompt in zip(*gate_closed.nonzero(), strict=True):
        replies[edit][prompt] = replies[-1][prompt]  # The original model's reply.
    return [[replies[edit][prompt] for prompt in range(len(prompts))] for edit in range(len(edits))]
