"""Access to the manual, whose examples the tests run."""

import re

from tests.support import REPOSITORY_ROOT


def read_documentation():
    return "\n".join(path.read_text() for path in sorted((REPOSITORY_ROOT / "docs").rglob("*.md")))


def find_python_example(marker):
    """Return the manual's only Python code block that contains `marker`."""
    (code,) = (code for code in re.findall(r"```python\n(.*?)```", read_documentation(), re.DOTALL) if marker in code)
    return code
