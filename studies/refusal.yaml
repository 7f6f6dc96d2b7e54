description: Make the model refuse harmless requests.
model: HuggingFaceTB/SmolLM2-135M-Instruct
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
