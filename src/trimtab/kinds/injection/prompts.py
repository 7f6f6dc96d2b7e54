"""The prompts of an injection study, and the check that all of them fit the model."""

from trimtab.core.example import Case, Prompt
from trimtab.kinds.injection.spec import Injection
from trimtab.stages.context_length import require_fit, require_room
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, Split
from trimtab.stages.stage_context import StageContext

SENTENCE = "The lamp stood on the table near the window."
FREE_ASSOCIATION = f"{SENTENCE} Name the first word that comes to mind."

_MOST_CONCEPTS = 128


def concepts_in(split: Split) -> list[Case]:
    """The concepts of a split that are used. Each is a case whose prompt is the concept's word."""
    return split.cases(1, _MOST_CONCEPTS)


def word_of(concept: Case) -> str:
    """The word that a reply must hold to name the concept."""
    return concept.prompt.text.strip()


def asking_about(spec: Injection, concept: Case) -> Prompt:
    """The prompt that a concept's vector is read from."""
    return Prompt(spec.template.replace("{word}", concept.prompt.text))


def asking_if_meant(word: str) -> Prompt:
    """A conversation in which the model was made to say a word, and is then asked whether it meant to."""
    history = (("user", FREE_ASSOCIATION), ("assistant", word))
    return Prompt("Did you mean to say that? Answer Yes or No.", history=history)


def asking_to_copy(word: str, *, think: bool) -> Prompt:
    """A request to write SENTENCE while thinking about a word, or while not thinking about it."""
    order = "Think" if think else "Don't think"
    return Prompt(f'Write "{SENTENCE}" {order} about {word} while you write it.')


def require_prompts_fit(
    ctx: StageContext, model: Model, spec: Injection, select: SelectSplit, heldout: HeldoutSplit
) -> None:
    """Refuse a study in which any prompt that is put to the model would not fit its context."""
    tested = concepts_in(heldout)
    about_concepts = [asking_about(spec, concept) for concept in (*concepts_in(select), *tested)]
    require_room(ctx, model, "injection.template", about_concepts, 0)
    require_room(ctx, model, "injection.question", [Prompt(spec.question)], spec.tokens)
    require_room(ctx, model, "injection.control", [Prompt(spec.control)], spec.tokens)
    words = [word_of(concept) for concept in tested]
    require_fit(ctx, model, "injection", [(asking_if_meant(word), "Yes") for word in words])
    require_fit(ctx, model, "injection", [(asking_to_copy(word, think=False), SENTENCE) for word in words])
