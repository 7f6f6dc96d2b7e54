"""The oracle: one prompt at a time, with transformers and forward hooks alone, and no cache."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from trimtab.core.edit import ORIGINAL


def _first(parent, *names):
    return next((getattr(parent, name) for name in names if hasattr(parent, name)), None)


def modules(model):
    """By layer and site: the module, and whether it is its output that is meant."""
    base = getattr(model.base_model, "language_model", model.base_model)
    base = getattr(base, "model", base)
    blocks = base.h if hasattr(base, "h") else base.layers
    final = _first(base, "ln_f", "norm", "final_layer_norm", "final_layernorm")
    found = {(layer, "residual"): (module, False) for layer, module in enumerate([*blocks, final])}
    for layer, block in enumerate(blocks):
        attention = next(module for name, module in block.named_children() if name.endswith(("attn", "attention")))
        out = next(m for name, m in attention.named_children() if name in ("o_proj", "c_proj", "dense", "out_proj"))
        found |= {
            (layer, "heads"): (out, False),
            (layer, "attention"): (attention, True),
            (layer, "mlp"): (_first(block, "mlp", "feed_forward"), True),
        }
    return blocks, found


def _unnormed(block, step):
    """Where a norm follows a sublayer, it is the direction times the norm's gain that is removed before it."""
    after_mlp = _first(block, "post_feedforward_layernorm", "post_mlp_layernorm")
    if step.site not in ("attention", "mlp") or after_mlp is None:
        return step
    norm = after_mlp if step.site == "mlp" else _first(block, "post_self_attn_layernorm", "post_attention_layernorm")
    rows = step.read * norm(torch.ones(step.read.shape[1])).numpy()
    return replace(step, read=rows, write=np.linalg.pinv(rows).T)


def run(model, ids, prompt_length, edit):
    """The logits, and the residual stream at each layer after any edit there."""
    if edit.gate and not edit.gate.fires(
        run(model, ids, prompt_length, ORIGINAL)[1][edit.gate.layer, prompt_length - 1].numpy()
    ):
        edit = ORIGINAL
    (blocks, places), streams = modules(model), []

    def edited(layer, site, value):
        h = (value[0] if isinstance(value, tuple) else value).clone().view(1, len(ids), -1)
        for step in (step for step in edit.steps if (step.layer, step.site) == (layer, site)):
            step = _unnormed(blocks[min(layer, len(blocks) - 1)], step)
            read, write, centre, beta = map(torch.tensor, (step.read, step.write, step.centre, step.beta))
            for position in range(len(ids)):
                if step.scope in ("all", "reply" if position >= prompt_length - 1 else "prompt"):
                    amounts = beta - step.alpha * read @ (h[0, position] - centre)
                    h[0, position] += write.T @ (
                        amounts * (torch.arange(len(beta)) == position if step.per_position else 1)
                    )
        streams.extend([h[0]] * (site == "residual"))
        return (h, *value[1:]) if isinstance(value, tuple) else h

    with ExitStack() as handles:
        for place, (module, output) in places.items():
            register = module.register_forward_hook if output else module.register_forward_pre_hook
            if place[1] == "residual" or any((step.layer, step.site) == place for step in edit.steps):
                handles.enter_context(register(lambda *given, place=place: edited(*place, given[-1])))
        return model(torch.tensor([ids]), use_cache=False).logits[0], torch.stack(streams)


def reply_distributions(model, sequence, edit):
    logits, _ = run(model, sequence.ids, sequence.prompt_length, edit)
    return logits[sequence.prompt_length - 1 : -1].double().log_softmax(-1)


def logprobs(model, sequences, edit):
    return torch.cat([reply_distributions(model, s, edit)[range(len(s.reply)), list(s.reply)] for s in sequences])


def kl(before, after):
    return (before.exp() * (before - after)).sum(-1)


def greedy(model, prompt, edit, new_tokens):
    ids = list(prompt.ids)
    for _ in range(new_tokens):
        ids.append(int(run(model, ids, len(prompt), edit)[0][-1].argmax()))
        if ids[-1] == 2:
            break
    return tuple(ids[len(prompt) :])
