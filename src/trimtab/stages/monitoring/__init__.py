"""Stages that watch: monitors, scans of transcripts, and screens of fine-tuning data and checkpoints."""
