"""Rendering and validation of prompt templates: sandboxed Jinja in which the review is `{{ text }}`."""

import re
from functools import cache
from pathlib import Path

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment

from eco_dist.errors import UserError
from eco_dist.tasks.base import Task
from eco_dist.tasks.terms import collapse_whitespace
from eco_dist.utils.files import read_text

_BINDING_MARKER = "{# of the run #}"  # stored in prompt.json, after each assignment that bind_label_sets prepends
_BINDINGS_PATTERN = re.compile(r"\A\{% set .*" + re.escape(_BINDING_MARKER))
_VARIABLES_HINT = "the review is {{ text }}, and a task that has them gives {{ polarities }} and {{ categories }}"


def render_template(template: str, text: str) -> str:
    """Return the user message for the review `text`, whose whitespace is collapsed."""
    return _compile_template(template).render(text=collapse_whitespace(text))


def bind_label_sets(template: str, task: Task | None) -> str:
    """Prepend assignments for the label sets of `task` that `template` uses, so that `text` is its only variable.

    The assignments of an earlier call are replaced.
    """
    template = _BINDINGS_PATTERN.sub("", template)
    variables = meta.find_undeclared_variables(SandboxedEnvironment().parse(template))
    names = [name for name in ("polarities", "categories") if name in variables and getattr(task, name, None)]
    assignments = (f"{{% set {name} = {', '.join(getattr(task, name))!r} %}}{_BINDING_MARKER}" for name in names)
    return "".join(assignments) + template


def read_template(path: Path, task: Task | None = None) -> str:
    """Return the template in the file `path`, validated and with the label sets of `task` bound."""
    return validate_template(read_text(path), task, str(path))


def validate_template(template: str, task: Task | None, source_location: str) -> str:
    """Return `template` with the label sets of `task` bound.

    Raise UserError, naming `source_location`, if it does not render or does not include the review.
    """
    try:
        template = bind_label_sets(template, task)
        includes_review = render_template(template, "one review") != render_template(template, "another")
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{source_location}:{error.lineno}: {error.message}") from None
    except jinja2.TemplateError as error:
        raise UserError(f"{source_location}: {error.message}; {_VARIABLES_HINT}") from None
    if not includes_review:
        raise UserError(f"{source_location}: the template never shows the review; add {{{{ text }}}}")
    return template


@cache
def _compile_template(template: str) -> jinja2.Template:
    return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(template)
