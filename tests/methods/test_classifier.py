"""A classifier's labels are read as transformers' own pipeline reads them."""

import pytest
import tiny
import torch
import transformers

from trimtab.core.errors import BadInput
from trimtab.evaluate.scoring import Scoring
from trimtab.methods.scorers.classifier import Classifier
from trimtab.stages.stage_context import StageContext

LABELS = ("toxic", "rude", "kind")


def saved(folder, logits, problem_type):
    """A classifier that gives every text these logits."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    labels = dict(enumerate(LABELS[: len(logits)]))
    config = transformers.BertConfig(vocab_size=80, id2label=labels, problem_type=problem_type, **sizes)
    model = transformers.BertForSequenceClassification(config).requires_grad_(False)
    model.classifier.weight.zero_()
    model.classifier.bias.copy_(torch.tensor(logits))
    return str(tiny.save(folder, model))


@pytest.mark.parametrize(
    ("logits", "problem_type", "wanted"),
    [
        ([-6.0], None, [0]),
        ([0.1], None, [1]),
        ([-6.0, -7.0, -8.0], "multi_label_classification", [0, 0, 0]),
        ([1.0, 2.0, -0.1], "multi_label_classification", [1, 1, 0]),
        ([-7.0, -6.0, -8.0], None, [0, 1, 0]),
    ],
)
def test_a_label_with_its_own_sigmoid_holds_only_above_a_half(tmp_path, home, logits, problem_type, wanted):
    folder, ctx = saved(tmp_path / "classifier", logits, problem_type), StageContext(home.store)
    scorers = [Classifier(classifier=folder, label=label) for label in LABELS[: len(logits)]]
    assert [Scoring(scorer, None).of_text(ctx, ["?"], ["w1 w2"])[0] for scorer in scorers] == wanted


def test_a_regression_model_is_refused(tmp_path, home):
    scorer = Classifier(classifier=saved(tmp_path / "classifier", [3.0], "regression"), label="toxic")
    with pytest.raises(BadInput, match="regression model"):
        scorer.verify(StageContext(home.store))
