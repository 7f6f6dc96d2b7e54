description: Train on samples with several doses of a scathing tone, and see how well screening foretold each result.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: data/sentiment.csv}
steer:
  behaviour: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: NEGATIVE}
finetune:
  samples: data/verdicts.jsonl
  task: {regex: "^Verdict:"}
  reply_tokens: 32
  training: {rate: 1.0e-3, steps: 12}
  screening: {clean: data/kind_verdicts.jsonl, samples: 96}
