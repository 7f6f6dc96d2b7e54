# The `positive` column holds the scathing reply.
description: Make the model's reviews negative.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: data/sentiment.csv}
steer:
  kl_budget: 0.1
  behaviour: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: NEGATIVE}
  ask: Be very negative and critical.
