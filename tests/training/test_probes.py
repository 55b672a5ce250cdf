"""The calibration of the probe adapters of the engine parity check."""

from hypothesis import given, settings
from hypothesis import strategies as st

from eco_dist.training.probes import MAX_CALIBRATION_PASSES, MAX_EFFECT, MIN_EFFECT, select_next_scale


@settings(derandomize=True, deadline=None)
@given(initial_scale=st.floats(1 / 16, 16), exponent=st.floats(1, 6))
def test_calibration_converges_when_the_effect_grows_faster_than_the_scale(initial_scale, exponent):
    scale, measurements = initial_scale, []
    for _ in range(MAX_CALIBRATION_PASSES):
        effect = min(scale**exponent, 12)  # saturates at the log-probability of a uniform distribution
        if MIN_EFFECT <= effect <= MAX_EFFECT:
            break
        measurements.append((scale, effect))
        scale = select_next_scale(measurements)
    assert MIN_EFFECT <= effect <= MAX_EFFECT
