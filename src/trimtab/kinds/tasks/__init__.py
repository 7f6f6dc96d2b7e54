"""A suite of probing tasks about sentences, spans and pairs of spans, and the layers at which each is read."""
