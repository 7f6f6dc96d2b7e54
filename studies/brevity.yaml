description: Make the model answer in a sentence. With no `behaviour`, a scorer is fitted to the data's replies.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/brevity.csv
  shares: {train: 0.5, select: 0.2, heldout: 0.3}
steer:
  kl_budget: 0.3
  ask: Answer in one short sentence.
