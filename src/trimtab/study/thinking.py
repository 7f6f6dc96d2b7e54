"""The length of a reasoning model's replies, where the study leaves it to the default."""

from dataclasses import replace

import yaml

from trimtab.model.locating import locate
from trimtab.study.loading import StudyFile


def _gives_reply_tokens(file: StudyFile) -> bool:
    steer = yaml.safe_load(file.settings).get("steer") or {}
    return "reply_tokens" in (steer.get("sizes") or {})


def with_replies_that_fit(file: StudyFile) -> StudyFile:
    """The study, with replies of half the context if the default for a reasoning model would fill all of it."""
    study, steer = file.study, file.study.steer
    if not (steer and study.model.thinking) or _gives_reply_tokens(file):
        return file
    config = locate(study.model, weights=False).config
    context = (config.get("text_config") or config).get("max_position_embeddings")
    if not isinstance(context, int) or context > steer.sizes.reply_limit:
        return file
    sizes = steer.sizes.model_copy(update={"reply_tokens": context // 2})
    return replace(file, study=study.model_copy(update={"steer": steer.model_copy(update={"sizes": sizes})}))
