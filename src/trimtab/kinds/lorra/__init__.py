"""LoRRA: an adapter that moves the activations as an instruction would, judged as an edit is."""
