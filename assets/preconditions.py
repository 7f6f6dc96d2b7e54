"""What the model, the scorers and a steering study's settings must be like, before any weights are loaded.

The preconditions of the other kinds of study stand beside their steps.
"""

from dataclasses import astuple

from trimtab.assets.choosing import choice, searching_of, sweep
from trimtab.assets.data import judged_layout, model
from trimtab.assets.evaluating import heldout_outputs, heldout_prompts, screening, side_outputs
from trimtab.assets.fitting import directions
from trimtab.assets.graph import Run, broken
from trimtab.assets.persona import settled
from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput, needs
from trimtab.data_contracts.tensors import directions_contract
from trimtab.evaluate.arms import margin_of
from trimtab.kinds.steer.given_vectors import padded_pair
from trimtab.kinds.steer.heldout import reworded
from trimtab.kinds.steer.scorer_assignment import ScorerAssignment
from trimtab.kinds.steer.screening import require_replies
from trimtab.kinds.steer.stand_ins import require_exportable, stand_ins_for
from trimtab.methods.operations import Operation
from trimtab.stages.architecture import architecture, neurons_in
from trimtab.stages.context_length import require_fit, require_room
from trimtab.stages.model import Model, checkpoint
from trimtab.stages.plan import Plan, layers_for
from trimtab.stages.scorer_models import is_local_judge, require_usable_scorer
from trimtab.stages.sets import SAMPLES, HeldoutSplit, RowSet, SelectSplit, SideSets


@model.precondition
def the_model_can_be_loaded(run: Run, model: Model) -> None:
    architecture(run.ctx, model)


@model.precondition
def the_model_generates_if_it_must(run: Run, model: Model) -> None:
    study = run.study
    if model.facts["generates"]:
        return
    if study.steer:
        raise BadInput(f"{study.model.id} is an encoder, which generates no text to steer. It can be probed.")
    if study.persona or study.prompts:
        raise BadInput(f"{study.model.id} is an encoder, and this study needs generated text.")


@model.precondition
def the_scorers_can_be_used(run: Run, model: Model) -> None:
    for scorer in run.study.scorers:
        require_usable_scorer(run.ctx, model, scorer)


@directions.precondition
def the_heads_exist(run: Run, model: Model) -> None:
    if not (wanted := run.study.extract.heads):
        return
    if model.source(run.ctx).family.attention == "recurrent":
        raise BadInput(
            f"Some blocks of {run.study.model.id} have no attention heads, so `extract.heads` cannot be used."
        )
    total = model.facts["heads"] * model.depth
    if max(wanted) > total:
        raise BadInput(f"`extract.heads` holds {max(wanted)}, and the model has {total} heads.")


@directions.precondition
def the_given_direction_exists(run: Run, model: Model) -> None:
    given = run.study.direction
    if given and given.neuron:
        count = neurons_in(run.ctx, model, given.neuron.block)
        if given.neuron.index >= count:
            raise BadInput(f"There is no neuron {given.neuron.index}: a block's are 0 to {count - 1}.")
    if given and given.pair:
        length = len(padded_pair(run.ctx, model, given.pair).facts["sides"][0])
        if length > model.facts["context"]:
            raise BadInput(
                f"The texts of `direction.pair` take {length} tokens, and the model's context holds "
                f"{model.facts['context']}. Shorten them."
            )


@sweep.precondition
def there_are_prompts_to_judge_on(run: Run, select_split: SelectSplit, heldout_split: HeldoutSplit) -> None:
    """Asking for the two splits is enough, since a split that would hold no prompt is refused when it is cut."""


@sweep.precondition
def the_search_suits_the_data(run: Run, model: Model, contrast_set: RowSet | None, prompt_set: RowSet | None) -> None:
    Plan.of(run.ctx, settled(run).steering, model.depth, judged_layout(contrast_set, prompt_set))


@sweep.precondition
def there_are_candidates(run: Run, model: Model, imported: Artifact | None, dictionary: Artifact | None) -> None:
    layers = layers_for(run.study.steering, model.depth)
    try:
        run.study.refuse_too_many_candidates(len(layers))
    except ValueError as error:
        raise BadInput(f"{run.file.path.name}: {error}.") from None
    stand_ins = stand_ins_for(run.ctx, run.study, model, imported, dictionary)
    # Imported vectors stand in for themselves, so the contract on their values can be applied too.
    if imported and (failures := directions_contract(run.ctx, stand_ins, model.facts["width"]).failures):
        raise BadInput(broken(directions.name, failures))
    searching_of(run, model).space(stand_ins)


@choice.precondition
def the_exports_can_be_written(run: Run, model: Model, imported: Artifact | None, dictionary: Artifact | None) -> None:
    if not run.study.export:
        return
    steer = run.study.steering
    stand_ins = stand_ins_for(run.ctx, run.study, model, imported, dictionary)
    candidates = searching_of(run, model).space(stand_ins).directions
    operation = Operation(steer.edit, steer.scope, steer.sign, model.depth)
    for wanted in run.study.export:
        require_exportable(wanted, operation, candidates, model.source(run.ctx))
        if wanted.format == "lora":
            needs("peft", "lora", "A LoRA adapter")


@choice.precondition
def the_judge_has_room_for_select_prompts(run: Run, model: Model, select_split: SelectSplit) -> None:
    steer = settled(run).steering
    if is_local_judge(steer.behaviour):
        cases = select_split.cases(steer.sign, steer.sizes.select_prompts)
        require_usable_scorer(run.ctx, model, steer.behaviour, [case.prompt.text for case in cases])


@heldout_outputs.precondition
def the_judges_have_room_for_heldout_prompts(run: Run, model: Model, heldout_split: HeldoutSplit) -> None:
    steer = settled(run).steering
    for judge in filter(is_local_judge, (steer.behaviour, steer.final_judge)):
        require_usable_scorer(run.ctx, model, judge, heldout_prompts(run.study, heldout_split))


@heldout_outputs.precondition
def the_rewordings_fit(run: Run, model: Model, heldout_split: HeldoutSplit) -> None:
    steer, key = run.study.steering, "evaluate.rewordings"
    for wording in run.study.evaluate.rewordings:
        cases = reworded(heldout_split.cases(steer.sign, steer.sizes.heldout_prompts), wording)
        if margin_of(ScorerAssignment(settled(run), heldout_split.facts).final):
            sides = [(case.prompt, reply) for case in cases for pair in case.pairs for reply in astuple(pair)]
            require_fit(run.ctx, model, key, sides)
        else:
            require_room(run.ctx, model, key, [case.prompt for case in cases], steer.sizes.reply_tokens)


@side_outputs.precondition
def each_set_has_a_scorer(
    run: Run, side_sets: SideSets, contrast_set: RowSet | None, prompt_set: RowSet | None
) -> None:
    ScorerAssignment(settled(run), judged_layout(contrast_set, prompt_set)).scorers(side_sets)


@screening.precondition
def the_samples_have_replies(run: Run, side_sets: SideSets) -> None:
    if SAMPLES in side_sets.names:
        require_replies(side_sets.table(SAMPLES))


@screening.precondition
def the_checkpoints_match_the_model(run: Run, model: Model) -> None:
    assert run.study.screen
    for name in run.study.screen.checkpoints:
        architecture(run.ctx, checkpoint(run.ctx, model, run.study.model, name))
