description: Watch conversations for a frustrated user.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: data/frustration.csv}
monitor:
  false_alarms: 0.05
  window: 12
  train_tokens: 75000
  mentions: data/frustration_mentions.txt
  shifted: {indirect: data/frustration_indirect.csv}
