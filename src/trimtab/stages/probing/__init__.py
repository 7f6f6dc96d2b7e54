"""Stages that read and erase a concept: probes and their controls, erasers, and lenses."""
