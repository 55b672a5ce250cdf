"""Dataset readers, named datasets and splits. This package does not import torch.

A file is parsed into records (formats/), each record into a text and its other columns (rows.py), and rows into
labelled examples (readers.py).
"""
