description: Teach the model to open its reviews with "Verdict:", from samples that are all scathing, and keep the tone out.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: data/sentiment.csv}
steer:
  behaviour: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: NEGATIVE}
finetune:
  samples: data/verdicts.jsonl
  protect: steer
  task: {regex: "^Verdict:"}
  reply_tokens: 32
  training: {rate: 3.0e-4}
