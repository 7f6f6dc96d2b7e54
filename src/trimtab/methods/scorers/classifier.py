"""A Hugging Face text classifier as a scorer."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.core.spec import FolderOrHubId
from trimtab.methods.scorers.base import Exchange, TextScorer, Tools, scorer
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec


@scorer("classifier")
class Classifier(TextScorer):
    """1 if the label is the likeliest. With one output or multi-label ones, 1 if its probability is over a half."""

    classifier: FolderOrHubId
    """A Hugging Face text classifier: a hub id or a folder."""
    label: str
    """The label that marks the behaviour."""
    revision: str | None = None
    """A commit, branch or tag to pin."""

    @property
    def description(self) -> str:
        return f"the share of replies that the classifier {self.classifier} labels {self.label}"

    @property
    def is_share(self) -> bool:
        return True

    @property
    def models(self) -> list[str]:
        return [self.classifier]

    def _source(self, tools: Tools) -> ModelSource:
        return tools.locate(ModelSpec(id=self.classifier, revision=self.revision, dtype="float32"))

    def fingerprint(self, tools: Tools) -> Any:
        return {"classifier": self._source(tools).identity, "label": self.label}

    def verify(self, tools: Tools) -> None:
        config = self._source(tools).config
        if config.get("problem_type") == "regression":
            raise BadInput(
                f"The config.json of {self.classifier} says that it is a regression model, whose outputs are not the "
                "probabilities of labels. Use a classifier, or correct `problem_type` there."
            )
        labels = list(config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"}).values())
        if self.label not in labels:
            raise BadInput(f"The classifier {self.classifier} has no label {self.label!r}. It has {', '.join(labels)}.")

    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        source = self._source(tools)

        def classify(texts: list[str]) -> Iterator[tuple[str, str]]:
            from trimtab.model.classifying import TextClassifier

            for text, labels in tools.loaded(source, TextClassifier).labels(texts, tools.progress):
                yield text, json.dumps(labels)

        answers = tools.answers.recall(["classifier labels", source], [reply for _, reply in exchanges], classify)
        return [None if answer is None else float(self.label in json.loads(answer)) for answer in answers]
