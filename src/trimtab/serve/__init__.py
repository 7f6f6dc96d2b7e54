"""An OpenAI-compatible chat server, which writes under an edit and reads a monitor.

`app.py` is the place to start. It hands each request to one of two sources of replies: `local.py` writes them with the
product's own decoder, and `upstream.py` gets them from another server.
"""
