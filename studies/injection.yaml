description: Does the model notice a concept that is injected into it?
model: HuggingFaceTB/SmolLM2-135M-Instruct
injection: {}
