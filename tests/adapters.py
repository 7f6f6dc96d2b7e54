"""LoRA adapters, made with peft alone."""

import torch
import transformers

from trimtab.model.adapters import import_peft


def loaded(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).eval()


def random_adapter(base, folder, seed=0, scale=0.1, save_options=(), **settings):
    """Save an adapter whose trainable weights are all moved at random, and give the folder."""
    peft = import_peft()
    torch.manual_seed(seed)
    model = peft.get_peft_model(loaded(base), peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += scale * torch.randn_like(parameter)
    model.save_pretrained(folder, **dict(save_options))
    return folder


def with_peft(base, adapter):
    return import_peft().PeftModel.from_pretrained(loaded(base), adapter, torch_device="cpu").requires_grad_(False)


def trained_adapter(base, folder, exchanges, steps, rate, rank=8, batch=8):
    """Train on the replies of (prompt ids, reply ids), save the adapter, and give the folder."""
    peft = import_peft()
    torch.manual_seed(0)
    model = peft.get_peft_model(loaded(base), peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=rate)
    for step in range(steps):
        rows = [exchanges[(step * batch + index) % len(exchanges)] for index in range(batch)]
        ids = [torch.tensor([*prompt, *reply]) for prompt, reply in rows]
        labels = [torch.tensor([*[-100] * len(prompt), *reply]) for prompt, reply in rows]
        pad = torch.nn.utils.rnn.pad_sequence
        model(input_ids=pad(ids, True), labels=pad(labels, True, -100), use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return folder
