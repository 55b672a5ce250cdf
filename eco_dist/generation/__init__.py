"""Grammar-constrained diverse beam search, on vLLM or on the embedded transformers engine, and voting over beams.

`search` defines the algorithm and the request types, and `interface` the methods that every engine has.
"""
