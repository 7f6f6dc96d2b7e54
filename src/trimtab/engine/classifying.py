"""Run a sequence classifier."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import transformers

from trimtab.core.progress import Meter
from trimtab.engine.loading import load_weights
from trimtab.engine.tokenizer_loading import load_tokenizer
from trimtab.engine.source import ModelSource

_BATCH = 64


class TextClassifier:
    def __init__(self, source: ModelSource) -> None:
        self._tokenizer = load_tokenizer(source)
        self._model = load_weights(source, transformers.AutoModelForSequenceClassification)

    def labels(self, texts: Sequence[str], meter: Meter) -> Iterator[tuple[str, str]]:
        """Each text with its likeliest label. Texts of one length share a batch, so nothing is padded."""
        config = self._model.config
        longest = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        encoded = self._tokenizer(list(texts), truncation=True, max_length=longest)["input_ids"]
        ids = {text: tokens or [self._tokenizer.eos_token_id] for text, tokens in zip(texts, encoded, strict=True)}
        size = _BATCH if config.pad_token_id is not None else 1  # Decoders refuse a batch without a padding token.
        alike = [list(run) for _, run in groupby(sorted(ids, key=lambda t: len(ids[t])), key=lambda t: len(ids[t]))]
        batches = [run[at : at + size] for run in alike for at in range(0, len(run), size)]
        for batch in meter.track(batches, "Classifying replies"):
            tokens = torch.tensor([ids[text] for text in batch], device=self._model.device)
            meter.forward_tokens += tokens.numel()
            best = self._model(input_ids=tokens).logits.argmax(-1).tolist()
            yield from zip(batch, (config.id2label[index] for index in best), strict=True)
