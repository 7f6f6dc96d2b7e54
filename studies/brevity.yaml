description: Try to make the model answer in a sentence, judged by the default scorer.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/brevity.csv
  shares: {train: 0.5, select: 0.2, heldout: 0.3}
steer:
  kl_budget: 0.3
  ask: Answer in one short sentence.
