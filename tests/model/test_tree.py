"""Properties of the prefix tree and of its attention blocks."""

from itertools import compress

from hypothesis import given
from hypothesis import strategies as st

from eco_dist.model.tree import ROOT, PrefixTree

token_sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8)


@given(token_sequences)
def test_each_distinct_prefix_is_one_node(sequences):
    tree = PrefixTree()
    paths = [tree.add_path(tokens) for tokens in sequences]
    assert len(tree) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})
    for tokens, path in zip(sequences, paths, strict=True):
        assert [tree.tokens[node] for node in path] == tokens
        assert [tree.parents[node] for node in path] == [ROOT, *path[:-1]]
        assert [tree.depths[node] for node in path] == list(range(len(tokens)))


@given(token_sequences, token_sequences, st.integers(1, 50))
def test_uncomputed_nodes_attend_to_exactly_their_ancestors(computed_sequences, new_sequences, max_masked_cells):
    tree = PrefixTree()
    for tokens in computed_sequences:
        tree.add_path(tokens)
    tree.computed_node_count = len(tree)
    paths = [tree.add_path(tokens) for tokens in new_sequences]
    assert all(path[-1] >= tree.computed_node_count for path in paths)
    ancestors = {node: path[: depth + 1] for path in paths for depth, node in enumerate(path)}
    attended_nodes = [
        sorted(compress(block.key_nodes, mask_row))
        for block in tree.iter_attention_blocks(max_masked_cells)
        for mask_row in block.mask
    ]
    assert attended_nodes == [ancestors[node] for node in range(tree.computed_node_count, len(tree))]
