"""Inference: generation from texts to predictions, their metrics and output files, and model export."""
