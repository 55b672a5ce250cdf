import pytest
import torch

from eco_dist.model.lora import PooledDropout


def test_dropout_masks_have_the_rate_are_independent_and_follow_the_seed():
    dropout = PooledDropout(0.1)
    inputs = torch.ones(999, 1001)
    layer_indices = [dropout.register_layer(1001), dropout.register_layer(1001)]
    dropped_by_pass = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        dropout.sample_masks(999, inputs)
        dropped_by_pass.append([dropout.get_mask(index, inputs) == 0 for index in layer_indices])
    (dropped, dropped_in_next_layer), (dropped_in_next_pass, _), (dropped_with_same_seed, _) = dropped_by_pass
    assert dropped.float().mean().item() == pytest.approx(0.1, abs=0.002)
    for other_dropped in (dropped_in_next_layer, dropped_in_next_pass):
        assert (dropped & other_dropped).float().mean().item() == pytest.approx(0.01, abs=0.001)
    assert torch.equal(dropped_with_same_seed, dropped)
