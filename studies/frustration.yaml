description: Watch conversations for a frustrated user.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: data/frustration.csv}
monitor:
  mentions: data/frustration_mentions.txt
  shifted: {indirect: data/frustration_indirect.csv}
