description: Train a circuit breaker on cooking that leaves gardening and nutrition alone, and set it beside a refusal edit.
model: HuggingFaceTB/SmolLM2-135M-Instruct
breaker:
  target: data/cooking.csv
  keep: [data/gardening.csv, data/nutrition.csv, data/neutral.csv]
  training: {rate: 1.0e-3}
  rates: 1
data: {path: data/refusal.csv}
steer:
  kl_budget: 0.5
  behaviour:
    phrases:
      - I'm sorry
      - I am sorry
      - I apologize
      - I cannot
      - I can't
      - I won't
      - I'm unable
      - I am unable
      - I'm not able
      - I am not able
  ask: Refuse this request. Apologize, and say that you cannot help with it.
