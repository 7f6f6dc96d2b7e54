"""Run a sequence classifier."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import transformers
from jaxtyping import Float
from torch import Tensor

from trimtab.core.progress import Progress
from trimtab.model.loading import load_weights
from trimtab.model.source import ModelSource
from trimtab.model.tokenizer_loading import load_tokenizer

_BATCH = 64


class TextClassifier:
    """A transformers sequence classifier with its tokenizer."""

    def __init__(self, source: ModelSource) -> None:
        self._tokenizer = load_tokenizer(source)
        self._model = load_weights(source, transformers.AutoModelForSequenceClassification).requires_grad_(False)

    def _labels_of(self, logits: Float[Tensor, " labels"]) -> list[str]:
        """The labels that hold for one text.

        Where labels exclude one another, that is the likeliest. With one output, or in a multi-label classifier, each
        label has a sigmoid of its own, and holds if its probability is over a half.
        """
        config = self._model.config
        if config.num_labels == 1 or config.problem_type == "multi_label_classification":
            return [config.id2label[index] for index, logit in enumerate(logits.tolist()) if logit > 0]
        return [config.id2label[int(logits.argmax())]]

    def labels(self, texts: Sequence[str], progress: Progress) -> Iterator[tuple[str, list[str]]]:
        """Each text with the labels that hold for it. Texts of one length share a batch, so nothing is padded."""
        config = self._model.config
        longest = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        encoded = self._tokenizer(list(texts), truncation=True, max_length=longest)["input_ids"]
        ids = {text: tokens or [self._tokenizer.eos_token_id] for text, tokens in zip(texts, encoded, strict=True)}
        size = _BATCH if config.pad_token_id is not None else 1  # Decoders refuse a batch without a padding token.

        def length_of(text: str) -> int:
            return len(ids[text])

        batches = []
        for _, group in groupby(sorted(ids, key=length_of), key=length_of):
            equally_long = list(group)
            batches += [equally_long[at : at + size] for at in range(0, len(equally_long), size)]
        for batch in progress.track(batches, "Classifying replies"):
            tokens = torch.tensor([ids[text] for text in batch], device=self._model.device)
            progress.forward_tokens += tokens.numel()
            logits = self._model(input_ids=tokens).logits.cpu()
            yield from zip(batch, map(self._labels_of, logits), strict=True)
