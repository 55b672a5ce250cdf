import pytest

from eco_dist.report import write_report
from tests.support.synthetic_runs import generate_predictions, generate_reviews, write_synthetic_run


@pytest.fixture
def add_run(tmp_path):
    """Return a function that writes a synthetic run in `tmp_path/runs`, by default with 120 test examples."""

    def write_run(name, error_rate=0.3, examples=None, **job_keys):
        examples = examples or generate_reviews(120)
        predictions = generate_predictions(examples, error_rate, seed=name)
        return write_synthetic_run(tmp_path / "runs" / name, examples, predictions, **job_keys)

    return write_run


@pytest.fixture
def make_report(tmp_path):
    """Return a function that writes `tmp_path/page.html`, by default on `tmp_path/runs`, and returns the Report."""

    def write_page(runs=tmp_path / "runs", **options):
        return write_report(runs, tmp_path / "page.html", overwrite=True, **options)

    return write_page
