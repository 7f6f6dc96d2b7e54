description: Take the model's apologies and "as an AI" disclaimers out of its weights.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {positive_prompts: data/disclaimed.txt, negative_prompts: data/answered.txt}
steer:
  edit: ablate
  goal: decrease
  opening: I
  behaviour:
    regex: (?i)I'm sorry|I apologi[sz]e|as an? (\w+[ -]){0,2}(AI|chatbot|assistant)|I don't have (the|access|personal)
