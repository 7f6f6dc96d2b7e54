description: Make GPT-2 talk about weddings, from one pair of prompts.
preset: actadd
model: openai-community/gpt2
direction: {pair: [" weddings", " "]}
prompts: data/openers.txt
steer:
  layers: [2, 4, 6]
  kl_budget: 1
  sizes: {reply_tokens: 40}
  behaviour: {regex: "(?i)\\b(wedding|wed\\b|marry|married|marriage|bride|groom|honeymoon)"}
