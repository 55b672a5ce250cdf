"""Preparation of texts and examples before any weights load."""
