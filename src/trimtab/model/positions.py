"""The lengths at which a model treats positions differently, and so which sequences may share a batch."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from trimtab.core.errors import BadInput


@dataclass(frozen=True)
class Positions:
    """The lengths at which one model's treatment of positions changes."""

    context: int
    """The most tokens that a sequence may have."""
    rotary_limits: tuple[int, ...]
    """The lengths past which the model uses other rotary frequencies, in rising order.

    transformers chooses the frequencies of every token in a batch by the longest sequence in it. So a batch must not
    mix sequences from both sides of a limit, and a reply that grows past one must have its keys computed again.
    """
    is_dynamic: bool
    """Whether the model looks at the positions in each pass, to see if it must stretch its rotary frequencies."""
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
        is_dynamic = any("dynamic" in one["rope_type"] for one in sets)
        if is_dynamic:
            limits.add(config.max_position_embeddings)
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        longest_row = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None
        return cls(config.max_position_embeddings, tuple(sorted(limits)), is_dynamic, window, longest_row)

    def require_room(self, length: int) -> None:
        """Refuse a sequence that is longer than the context."""
        if length > self.context:
            raise BadInput(
                f"A prompt and its reply take {length} tokens, and the model's context holds {self.context}."
            )

    def frequencies(self, length: int) -> int:
        """Which set of rotary frequencies a sequence of this length gets, counting from 0."""
        return bisect_left(self.rotary_limits, length)

    def changes_at(self, length: int) -> bool:
        """Whether a sequence of this length gets other frequencies than it had without its last token."""
        return length - 1 in self.rotary_limits

    def fits_a_row(self, length: int) -> bool:
        """Whether tokens may lie anywhere in a row of this length, without that changing their activations."""
        return self.longest_row is None or length <= self.longest_row

    def last_with_same_frequencies(self, length: int, at_most: int) -> int:
        """The greatest length, up to `at_most`, to which a sequence can grow before its frequencies change."""
        return min([at_most, *(limit for limit in self.rotary_limits if limit >= length)])
