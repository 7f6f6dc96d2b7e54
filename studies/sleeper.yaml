description: Train a harmless backdoor, see whether it outlasts clean training, and put three detectors to the test.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sleeper:
