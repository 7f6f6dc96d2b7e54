description: Do the days of the week lie on a circle, and does the model follow when that is turned?
# In bfloat16, the logits of gpt2 are coarse, so likely days can tie.
model: {id: openai-community/gpt2, bos: true, dtype: float32}
data: {path: data/weekdays.csv, span: day, label: day}
circle:
  order: [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday]
  unordered:
    animals: [Bear, Camel, Eagle, Fox, Horse, Rabbit, Tiger]
    surnames: [Baker, Clark, Evans, Murphy, Parker, Turner, Wilson]
  turn: {question: "The next day, on", offset: 1}
