"""The one decoder, which writes many replies token by token, with a different edit on each row of its batch.

`decoder.py` is the place to start. A step of decoding has fixed shapes and never waits for the host, so on CUDA it is
captured once and replayed. Elsewhere the same step is called each time.
"""
