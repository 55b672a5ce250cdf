"""Job dicts for tests."""


def select_method(job, method):
    """Return the job dict with `method` set, and without the keys that the method does not read."""
    from eco_dist.config import get_method_spec

    spec = get_method_spec(method)
    sections = {
        name: {key: value for key, value in section.items() if spec.reads_key(f"{name}.{key}")}
        for name, section in job.items()
        if isinstance(section, dict)
    }
    return job | sections | {"method": method}
