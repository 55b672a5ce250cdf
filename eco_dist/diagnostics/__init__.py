"""The checks of `eco doctor`, and the self-test that trains a tiny random model on this node."""
