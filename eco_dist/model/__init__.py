"""The model side of training and generation: tokenization, weight loading, LoRA and the prefix tree.

To learn the prefix tree, read `tree` (the data structure), `tree_runner` (a forward pass over it), `attention` (the
attention function of that pass) and `likelihood` (the log-probabilities that the losses take), in that order.
"""
