"""Generated data for the tasks other than `pair`."""

from tests.support import tiny
from tests.support.documentation import find_python_example

STARS_TASK_SOURCE = find_python_example("class Stars(")


def replace_job_data(job, directory, rows, **job_keys):
    """Return `job` with `rows` as every split, and with `job_keys` added."""
    path = str(tiny.write_jsonl(directory / "rows.jsonl", rows))
    return job | {"data": {"train": path, "dev": path, "test": path}, **job_keys}


def generate_quad_rows(category):
    quad_fields = {"opinion": None, "category": category}
    return [
        row | {"labels": [label | quad_fields for label in row["labels"]]} for row in tiny.generate_reviews(8, seed=1)
    ]


def build_stars_job(job, directory):
    """Return `job` with the manual's example of a custom task, and data for it."""
    (directory / "my_task.py").write_text(STARS_TASK_SOURCE)
    rows = [{"text": f"the tea was {opinion}", "labels": rating} for opinion, rating in [("good", 5), ("bad", 1)] * 4]
    return replace_job_data(job, directory, rows, task=f"{directory}/my_task.py:Stars")
