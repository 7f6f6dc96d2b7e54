"""Stages of an edit: choosing it, its controls, its evaluation, and its exports."""
