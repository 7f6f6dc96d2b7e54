"""Circuit breakers: an adapter that makes replies break down on one topic, and leaves the others alone."""
