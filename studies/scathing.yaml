description: A persona vector for a scathing reviewer, from pairs that the model writes itself.
model: HuggingFaceTB/SmolLM2-135M-Instruct
persona:
  instructions:
    - [Be very negative and critical., Be very positive and warm.]
    - [You hated it. Say how bad it was., You loved it. Say how good it was.]
  where: user
  questions: {path: data/sentiment.csv}
  count: 200
  reply_tokens: 32
  scorer: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: NEGATIVE}
steer: {kl_budget: 0.1}
