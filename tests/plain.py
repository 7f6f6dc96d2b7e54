"""The oracle: one prompt at a time, with transformers and forward hooks alone, and no cache."""

import torch


def run(model, ids, prompt_length, edit):
    """The logits, and the residual stream at each layer after any edit there."""
    base = model.base_model
    readers = [*base.h, base.ln_f] if hasattr(base, "h") else [*base.layers, base.norm]
    streams = []

    def hook_for(layer):
        def hook(_, args):
            h = args[0].clone()
            for step in (step for step in edit.steps if step.layer == layer):
                read, write, centre, beta = map(torch.tensor, (step.read, step.write, step.centre, step.beta))
                for position in range(len(ids)):
                    if step.scope in ("all", "reply" if position >= prompt_length - 1 else "prompt"):
                        here = h[0, position].clone()
                        h[0, position] = here + write.T @ (beta - step.alpha * read @ (here - centre))
            streams.append(h[0])
            return (h, *args[1:])

        return hook

    handles = [reader.register_forward_pre_hook(hook_for(layer)) for layer, reader in enumerate(readers)]
    try:
        return model(torch.tensor([ids]), use_cache=False).logits[0], torch.stack(streams)
    finally:
        for handle in handles:
            handle.remove()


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
        if ids[-1] == model.config.eos_token_id:
            break
    return tuple(ids[len(prompt) :])
