"""Reading and writing job settings as YAML 1.2.

The schema decides which scalars are text, so `slurm.partition: 0123` and `labels.categories: [1.10]` stay as typed.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from ruamel.yaml import YAML, MappingNode, Node, SafeRepresenter, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from eco_dist.config.schema import Job
from eco_dist.config.section import Section
from eco_dist.errors import UserError
from eco_dist.utils.files import read_text

_STRING_TAG, _BOOLEAN_TAG, _NULL_TAG = (f"tag:yaml.org,2002:{name}" for name in ("str", "bool", "null"))
_BOOLEAN_WORDS = ("yes", "no", "on", "off")


def _list_types(annotation: Any) -> Iterator[Any]:
    """Yield the containers and leaf types within a field's `annotation`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    yield origin or annotation
    for argument in arguments[:1] if origin is Annotated else arguments[-1:] if origin is dict else arguments:
        yield from _list_types(argument)


def _list_key_types(section: type[Section], prefix: str = "") -> Iterator[tuple[str, set[Any]]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _list_key_types(field.annotation, f"{name}.")
        else:
            yield f"{prefix}{field.alias or name}", set(_list_types(field.annotation))


_KEY_TYPES = dict(_list_key_types(Job))
_TEXT_KEYS = {key for key, types in _KEY_TYPES.items() if types & {str, Path}}
_TEXT_COLLECTION_KEYS = {key for key in _TEXT_KEYS if _KEY_TYPES[key] & {list, dict}}


def get_location(node: Node, path: Path) -> str:
    """Return `file:line` of `node`."""
    return f"{path}:{node.start_mark.line + 1}"


def compose_file(path: Path) -> Node | None:
    """Return the root node of `path`, or None if it holds no document."""
    text = read_text(path)
    try:
        return _create_yaml().compose(text)
    except YAMLError as error:
        hint = ". The file has a no-break space, which YAML does not treat as whitespace" if "\xa0" in text else ""
        raise UserError(_describe_error(error, path) + hint) from None


def construct_value(node: Node, key: str, path: Path) -> Any:
    """Return the value of `node` in `path`, typed for the dotted job `key`. The key of a whole job is ""."""
    try:
        return _construct(node, key)
    except (YAMLError, ValueError) as error:
        raise UserError(_describe_error(error, path)) from None


def parse_override(key: str, text: str) -> Any:
    """Return the value of the command-line override `key=text`. Under `grid.`, it may be a list of values."""
    job_key = key.removeprefix("grid.")
    is_single_string = key in _TEXT_KEYS - _TEXT_COLLECTION_KEYS or key.rpartition(".")[0] in _TEXT_COLLECTION_KEYS
    if is_single_string and text not in ("", "null", "~") and not re.fullmatch(r"""(["']).*\1""", text):
        return text  # a path may contain YAML syntax, such as ": " or " #"
    try:
        node = _create_yaml().compose(text)
        return node and _construct(node, job_key)
    except (YAMLError, ValueError):
        raise UserError(f"command line: {key}: '{text}' is not a valid YAML value") from None


def dump_yaml(values: Any) -> str:
    """Serialize JSON-compatible `values` so that YAML 1.1 and 1.2 parsers read the same values."""
    yaml, stream = _create_yaml(), io.StringIO()
    yaml.Representer = _PortableRepresenter
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 20  # never fold a path
    yaml.dump(values, stream)
    return stream.getvalue()


def _create_yaml() -> YAML:
    return YAML(typ="safe", pure=True)  # the C parser implements YAML 1.1


def _construct(node: Node, key: str) -> Any:
    _assign_tags(node, key, visited=set())
    return _create_yaml().constructor.construct_document(node)


def _assign_tags(node: Node, key: str, visited: set[tuple[int, str]], is_list_item: bool = False) -> None:
    """Tag the scalars of text keys as strings, and unquoted yes, no, on and off elsewhere as booleans."""
    if (id(node), key) in visited:  # an alias
        return
    visited.add((id(node), key))
    if isinstance(node, MappingNode):
        for name, value in node.value:
            if name.value == "<<":
                _assign_tags(value, key, visited)
                continue
            if key in _TEXT_KEYS:
                name.tag = _STRING_TAG
            _assign_tags(value, key if "." in key else f"{key}.{name.value}".lstrip("."), visited)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _assign_tags(item, key, visited, is_list_item=True)
    elif (schema_key := ".".join(key.split(".")[:2])) in _TEXT_KEYS:
        if node.tag != _NULL_TAG or (is_list_item and schema_key in _TEXT_COLLECTION_KEYS):
            node.tag = _STRING_TAG
    elif isinstance(node, ScalarNode) and not node.style and node.value.lower() in _BOOLEAN_WORDS:
        node.tag = _BOOLEAN_TAG


def _describe_error(error: Exception, path: Path) -> str:
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        return f"{path}:{error.problem_mark.line + 1}: not valid YAML: {error.problem}"
    return f"{path}: not valid YAML: {' '.join(str(error).split())}"


class _PortableRepresenter(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z/][\w./-]*", text) and text.lower() not in _BOOLEAN_WORDS
        return self.represent_scalar(_STRING_TAG, text, style=None if is_word else '"')

    def represent_number(self, number: float) -> ScalarNode:
        node = self.represent_float(number)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)  # YAML 1.1 reads 1e-08 as a string
        return node


_PortableRepresenter.add_representer(str, _PortableRepresenter.represent_text)
_PortableRepresenter.add_representer(float, _PortableRepresenter.represent_number)
