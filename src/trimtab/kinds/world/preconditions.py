"""What is refused in a world study before any weights are loaded."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import BadInput, listing
from trimtab.core.result import Result
from trimtab.data.splitting import SPLITS
from trimtab.kinds.world.sample import FirstTokens, Labelling, encoded
from trimtab.kinds.world.sequences import LabelledSequence, sequences_in
from trimtab.model.tokens import Encoder
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_MOST_OUTPUTS = 16_384
"""A probe has an output for each label of each variable."""
_MOST_ROWS_TOKENIZED = 2000


def _require_labels(source: str, name: str, by_split: dict[str, list[LabelledSequence]], unscored: set[str]) -> None:
    labellings = {split: Labelling.of(name, sequences) for split, sequences in by_split.items()}
    labels, variables = labellings["train"].labels, labellings["train"].variables
    if len(set(labels) - unscored) < 2:
        raise BadInput(f"{source}: {name!r} needs two labels to score in the train split, and has {listing(labels)}.")
    if len(labels) * len(variables) > _MOST_OUTPUTS:
        raise BadInput(
            f"{source}: {name!r} has {len(variables):,} variables and {len(labels):,} labels. Their product may be at "
            f"most {_MOST_OUTPUTS:,}, so leave out some variables, or merge some labels."
        )
    for split, labelling in labellings.items():
        if not (set(labelling.labels) - unscored and set(labelling.variables) & set(variables)):
            raise BadInput(f"{source}: the {split} split has no labels of {name!r} to score.")


def _require_tokens(encoder: Encoder, rows: RowSet, sequences: Sequence[LabelledSequence]) -> None:
    """The first rows are tried here. A later one with the same fault is refused when it is read."""
    if not encoder.tokenizer.is_fast:
        raise BadInput("The model's tokenizer does not say where its tokens lie in a text. It needs a tokenizer.json.")
    if all(getattr(encoder.tokenizer, f"{name}_token_id") is None for name in ("cls", "bos", "eos")):
        raise BadInput("The model's tokenizer needs a `bos_token` or an `eos_token`, to put before each sequence.")
    first = FirstTokens(encoder)
    places = rows.rows.select("source", "row").head(_MOST_ROWS_TOKENIZED).iter_rows()
    for (source, row), sequence in zip(places, sequences, strict=False):
        try:
            encoded(encoder, sequence.steps)
            for valid in [*(sequence.next or []), *(change.next for change in sequence.changes)]:
                first.of(valid or [])
        except BadInput as error:
            raise BadInput(f"{source}, row {row}: {error}") from None


@stage(role="prepare", cache=True)
def usable_sequences(
    ctx: StageContext,
    folder: Path,
    model: Model,
    rows: RowSet,
    labellings: Sequence[str],
    unscored: Sequence[str],
    layers: list[int],
    needs_next: bool,
) -> Result:
    source, sequences = rows.rows["source"][0], list(sequences_in(rows.rows))
    by_split: dict[str, list[LabelledSequence]] = {split: [] for split in SPLITS}
    for split, sequence in zip(rows.rows["split"], sequences, strict=True):
        by_split[split].append(sequence)
    for name in labellings:
        _require_labels(source, name, by_split, set(unscored))
    known = {label for name in labellings for label in Labelling.of(name, sequences).labels} if unscored else set()
    if unknown := set(unscored) - known:
        raise BadInput(f"`world.unscored` has {listing(sorted(unknown))}, and the labels are {listing(sorted(known))}.")
    if needs_next and not any(any(one.next or []) for one in by_split["heldout"]):
        raise BadInput(f"`world.least_valid` needs the valid steps, and no held-out row of {source} has a `next`.")

    has_changes = {split: any(one.changes for one in by_split[split]) for split in ("select", "heldout")}
    if any(has_changes.values()):
        if lacking := [split for split, has in has_changes.items() if not has]:
            raise BadInput(f"{source}: the {lacking[0]} split has no `changes`. Give some in every split, or in none.")
        if layers[0] == model.depth:
            raise BadInput(f"To change a label, `world.layers` needs a layer before the model's last, {model.depth}.")
    _require_tokens(model.encoder(ctx), rows, sequences)
    return Result()


def require_vocabulary(ctx: StageContext, model: Model) -> None:
    """An untrained model's configuration and tokenizer are written apart, so they may disagree."""
    from trimtab.model.loading import load_config

    outputs = load_config(model.source(ctx)).get_text_config().vocab_size
    tokens = len(model.encoder(ctx).tokenizer)
    if tokens > outputs:
        raise BadInput(
            f"The model's tokenizer has {tokens} tokens, and the `vocab_size` in its config.json is {outputs}."
        )


def refuse(reason: str) -> None:
    raise BadInput(reason)
