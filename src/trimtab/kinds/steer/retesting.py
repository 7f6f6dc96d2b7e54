"""Carry a frozen edit over to the model that it is retested on."""

import shutil
from pathlib import Path

from trimtab.core.edit import EDIT_FILE, header_of
from trimtab.data.fitted_rows import FITTED_ON
from trimtab.kinds.steer.selection import Choice, ChoiceResult, save_edit
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


@stage(Choice, role="fit")
def choice_for_another_model(ctx: StageContext, folder: Path, model: Model, choice: Choice) -> ChoiceResult:
    """The very same edit, in a file that has this model's signature, so that it applies to this model and no other.

    Nothing is chosen here. Its role is `fit` because it stands for the choice in the held-out log and in audits.
    """
    for name in choice.files:
        shutil.copyfile(choice.folder / name, folder / name)
    if choice.chosen:
        save_edit(ctx, folder, choice.edit, model, header_of(choice.folder / EDIT_FILE).get(FITTED_ON))
    return choice.result
