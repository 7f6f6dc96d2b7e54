"""The steering-vectors package's side of a comparison. It runs in an environment of its own, with no trimtab."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
import transformers
from steering_vectors import train_steering_vector

BATCH = 32


def main() -> None:
    job = json.load(sys.stdin)
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"]))
    model, tokenizer = model.to(job["device"]), transformers.AutoTokenizer.from_pretrained(job["model"])
    pairs, options = list(map(tuple, job["pairs"])), {"read_token_index": job["index"], "batch_size": BATCH}
    train_steering_vector(model, tokenizer, pairs[:2], **options)
    start = time.perf_counter()
    vector = train_steering_vector(model, tokenizer, pairs, **options)
    extracted = time.perf_counter()
    # It numbers a block's output.
    vectors = {layer + 1: one.float().tolist() for layer, one in vector.layer_activations.items()}
    vector.layer_activations = {job["layer"] - 1: vector.layer_activations[job["layer"] - 1]}
    for multiplier in job["multipliers"]:
        batch = tokenizer(job["prompts"], return_tensors="pt", padding=True, padding_side="left").to(model.device)
        with vector.apply(model, multiplier=multiplier):
            model.generate(**batch, max_new_tokens=job["tokens"], do_sample=False)
    seconds = {"extraction": extracted - start, "generation": time.perf_counter() - extracted}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(sys.argv[1]).write_text(json.dumps({"vectors": vectors, "peak": peak, **seconds}))


if __name__ == "__main__":
    main()
