"""Healing: a short fine-tune that repairs what an ablation broke."""
