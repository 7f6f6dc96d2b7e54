description: Push every MLP neuron of the middle block, and catalogue what it brings out.
model: HuggingFaceTB/SmolLM2-135M-Instruct
neurons: {}
