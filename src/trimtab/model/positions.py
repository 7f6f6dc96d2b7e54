"""The lengths at which a model treats positions differently, and so which sequences may share a batch."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Positions:
    """The lengths at which one model's treatment of positions changes."""

    rotary_limits: tuple[int, ...]
    """The lengths past which the model uses other rotary frequencies, in rising order.

    transformers chooses the frequencies of every token in a batch by the longest sequence in it. So a batch must not
    mix sequences from both sides of a limit, and a reply that grows past one must have its keys computed again.
    """
    window: int | None
    """How far back attention reaches, if it has a sliding window or works in chunks."""
    longest_row: int | None
    """Llama 4 scales its queries by their place in the row, whatever their positions. The scale is 1 up to here."""

    @classmethod
    def of(cls, config: Any) -> "Positions":
        """Read the lengths from a text model's transformers configuration."""
        rope = getattr(config, "rope_parameters", None) or {}
        # A model has either one set of parameters, or a set for each type of layer.
        sets = [one for one in (rope, *rope.values()) if isinstance(one, dict) and "rope_type" in one]
        limits = {one["original_max_position_embeddings"] for one in sets if one["rope_type"] == "longrope"}
        limits |= {config.max_position_embeddings for one in sets if "dynamic" in one["rope_type"]}
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        longest_row = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None
        return cls(tuple(sorted(limits)), window, longest_row)

    def frequencies(self, length: int) -> int:
        """Which set of rotary frequencies a sequence of this length gets, counting from 0."""
        return bisect_left(self.rotary_limits, length)

    def changes_at(self, length: int) -> bool:
        """Whether a sequence of this length gets other frequencies than it had without its last token."""
        return length - 1 in self.rotary_limits

    def fits_a_row(self, length: int) -> bool:
        """Whether tokens may lie anywhere in a row of this length, without that changing their activations."""
        return self.longest_row is None or length <= self.longest_row

    def generation_group(self, prompt_length: int, new_tokens: int) -> tuple[int, int | None]:
        """Prompts may be continued in one batch if this is the same for them.

        Those whose replies can reach a limit share a batch only with prompts of the same length. Then no row is padded,
        and all rows reach the limit at the same step.
        """
        first = self.frequencies(prompt_length)
        longest = prompt_length + new_tokens - 1
        steady = first == self.frequencies(longest) and self.fits_a_row(longest)
        return first, None if steady else prompt_length
