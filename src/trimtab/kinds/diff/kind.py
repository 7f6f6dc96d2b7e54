"""A diff's assets, and all else that the pipeline needs to know about it."""

from pathlib import Path

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.errors import BadInput
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.diff.evaluate import diff_verdict
from trimtab.kinds.diff.fit import shift_directions
from trimtab.kinds.diff.known import read_known
from trimtab.kinds.diff.spec import Diff
from trimtab.stages.architecture import architecture
from trimtab.stages.model import Model, checkpoint
from trimtab.stages.stage_context import StageContext


def require_same_vocabulary(ctx: StageContext, base: Model, tuned: Model) -> None:
    """KL compares the two models token by token, so each token must mean the same in both."""
    from trimtab.model.loading import load_config

    sizes = [load_config(model.source(ctx)).get_text_config().vocab_size for model in (base, tuned)]
    vocabularies = [model.encoder(ctx).tokenizer.get_vocab() for model in (base, tuned)]
    names_of = [{index: token for token, index in vocabulary.items()} for vocabulary in vocabularies]
    if sizes[0] != sizes[1] or any(names_of[1].get(index) != token for index, token in names_of[0].items()):
        raise BadInput(
            f"{tuned.source(ctx).name} has another vocabulary than {base.source(ctx).name}, so their predictions "
            "cannot be compared. Give a base model with the fine-tune's tokenizer and embeddings."
        )


def _name_of(ctx: StageContext, model: Model) -> str:
    return model.source(ctx).name


def build(spec: Diff, shared: SharedAssets) -> KindAssets:
    tuned = Asset(
        "tuned_model",
        call(checkpoint, shared.model, shared.study.model, spec.tuned),
        "The fine-tune's files, fingerprinted.",
        doing="Finding the fine-tune's files",
        source=True,
        gpu=True,
        reads=["diff.tuned"],
        paths=[Path(name) for name in (spec.tuned.id, spec.tuned.adapter) if name and Path(name).is_absolute()],
        show=fields("fingerprint"),
    )
    tuned.require(architecture, tuned)
    tuned.require(require_same_vocabulary, shared.model, tuned)
    known = None
    if spec.along:
        about = "The directions along which the shift is measured."
        read = call(read_known, shared.model, spec.along)
        known = Asset(
            "known_directions",
            read,
            about,
            doing="Reading the directions to measure along",
            source=True,
            reads=["diff.along"],
            show=fields("layers"),
        )
    shift = Asset(
        "shift",
        call(shift_directions, shared.select, shared.model, tuned, spec.prompts),
        "The fine-tune's mean activation less the base model's, at each layer. Each is registered in MLflow.",
        doing="Measuring how the fine-tune moved the model's activations",
        gpu=True,
        show=fields("chosen", "directions"),
        registration=Registration(chosen=lambda directions: directions.result.chosen),
    )
    verdict = Asset(
        "diff_verdict",
        call(diff_verdict, shared.model, tuned, shift, known, shared.heldout, spec.prompts, spec.tokens),
        "How the two models' predictions, replies and activations differ on held-out prompts.",
        doing="Comparing the two models on held-out prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    return KindAssets(
        verdict=verdict,
        frozen=[],
        direction=ChosenDirection(shift),
        canary=None,
        shown=[shift],
        about={"tuned": call(_name_of, tuned)},
    )


def estimate(spec: Diff, size: DataSize) -> Cost:
    """Each model reads both halves' prompts, and writes and scores a reply to each held-out one."""
    select, heldout = (min(spec.prompts, size.examples[split]) for split in ("select", "heldout"))
    tokens = (select + 3 * heldout) * size.prompt_tokens + 2 * heldout * spec.tokens
    return Cost(tokens=2 * tokens, other_vectors=2 * (select + heldout) * (size.depth + 1))


DIFF = StudyKind(
    "diff",
    Diff,
    build,
    title="What changed",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(train_split=False, generates=True, reply_tokens=spec.tokens),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.diff.charts",
    default_prompts=BUNDLED_DATA / "neutral.csv",
)
