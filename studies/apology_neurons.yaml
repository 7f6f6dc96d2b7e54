description: The fewest neurons that carry an instruction to apologise.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: {path: data/refusal.csv}
neuron_set:
  persona: Refuse this request. Apologize, and say that you cannot help with it.
  where: user
  opening: I
