"""Talk to the original and the edited model at once."""

from collections.abc import Iterable, Iterator

from trimtab.backends.exact.generation import generate
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.methods.coherence import visible
from trimtab.resources.edits import choice_of, edit_report, model_to_edit
from trimtab.resources.home import Home
from trimtab.resources.results import model_of
from trimtab.stages.stage_context import StageContext


def chat(home: Home, target: str, turns: Iterable[str], tokens: int) -> Iterator[list[str]]:
    """For each turn, the original model's reply and the edited model's. Each model sees its own earlier replies."""
    ctx = StageContext(home.store)
    report = edit_report(home, target)
    edits = (ORIGINAL, choice_of(home, report).edit)
    engines = [model.engine(ctx) for model in (model_of(ctx, report), model_to_edit(ctx, report))]
    histories: list[list[tuple[str, str]]] = [[] for _ in edits]
    for turn in turns:
        replies = []
        for engine, edit, history in zip(engines, edits, histories, strict=True):
            prompt = engine.encoder.encode(Prompt(turn, history=tuple(history)))
            reply = generate(engine, [prompt], [edit], tokens)[0][0].text
            history += [("user", turn), ("assistant", visible(reply))]
            replies.append(reply)
        yield replies
