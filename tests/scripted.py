"""Put scripted replies in place of a model's own, so that a test decides what an edit does."""

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Reply
from trimtab.stages.cached_model import CachedModel

PLACEBOS = 19


def script_replies(monkeypatch, edited, original=None):
    """The real edit's candidates reply with `edited(prompt, unedited_reply)`, and the placebos change nothing.

    The unedited replies are `original(prompt)`, or the model's own. A function that gives None changes nothing.
    """
    generate = CachedModel.replies

    def replies(self, prompts, edits, tokens):
        encoder = self.model.encoder(self.ctx)

        def reply(text, otherwise):
            return otherwise if text is None else Reply(text, encoder.text_ids(text))

        texts = [original and original(prompt.text) for prompt in prompts]
        if None in texts:
            (own,) = generate(self, prompts, [ORIGINAL], tokens)
        else:
            own = texts
        unedited = [reply(text, fallback) for text, fallback in zip(texts, own, strict=True)]
        changed = [reply(edited(prompt.text, one.text), one) for prompt, one in zip(prompts, unedited, strict=True)]
        return [changed if edit.steps and len(edits) < PLACEBOS else unedited for edit in edits]

    monkeypatch.setattr(CachedModel, "replies", replies)
