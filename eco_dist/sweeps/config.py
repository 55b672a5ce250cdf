"""The parser of a sweep file: a base job, variants and a grid, with the source location of every key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import MappingNode, Node, ScalarNode, SequenceNode

from eco_dist.config import CountOrZero, Job, Section
from eco_dist.config.overrides import Setting, is_sweep
from eco_dist.config.yaml_io import compose_file, get_location
from eco_dist.errors import UserError, format_suggestion

AxisValue = tuple[Setting, ...]  # a section such as {name: rest, limit: 9} sets several keys
Grid = dict[str, list[AxisValue]]


class SweepOptions(Section):
    """The keys of a sweep file that configure the sweep itself instead of its jobs."""

    output: Path
    puzzle: bool = False
    gpus: CountOrZero | None = None


TOP_LEVEL_KEYS = ("job", "set", "variants", "grid", *SweepOptions.model_fields)
_MISSING_VALUES_MESSAGE = "expected a list of values, such as [1, 2]"
_YAML_MERGE_KEY = "<<"


class _MappingEntry(NamedTuple):
    key: str
    location: str  # FILE:LINE of the key
    node: Node


@dataclass
class Variant:
    """A named set of job settings, with grid axes of its own."""

    name: str | None = None
    location: str = ""
    settings: list[Setting] = field(default_factory=list)
    grid: Grid = field(default_factory=dict)


@dataclass
class SweepFile:
    """The content of a sweep file, with the command line's overrides applied."""

    path: Path
    job: Setting | None = None  # the name or path of the base job file
    settings: list[Setting] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)
    grid: Grid = field(default_factory=dict)
    options: dict[str, Setting] = field(default_factory=dict)
    is_overridden: bool = False  # whether the command line selects variants or replaces the values of an axis

    def parse(self, overrides: Sequence[str]) -> None:
        """Fill the fields from the file at `path`, then apply each KEY=VALUE of `overrides`."""
        root_node = compose_file(self.path)
        entries = {entry.key: entry for entry in self._read_entries(root_node, f"{self.path}:1: a sweep file")}
        if "model" in entries and not is_sweep(entries):
            raise UserError(f"{self.path}: this is a job, not a sweep; name it under `job:` in a sweep file")
        for key, location, _ in entries.values():
            if key not in TOP_LEVEL_KEYS:
                raise UserError(f"{location}: {key}: unknown key in a sweep file; {_suggest_key(key)}")
        for key, location, node in sorted(entries.values()):  # `job` precedes `set`, which overrides it
            context = f"{location}: {key}"
            if key == "job" and isinstance(node, ScalarNode) and node.value:
                self.job = Setting(key, node.value, location, self.path.parent)
            elif key in ("job", "set"):
                self.settings += self._parse_settings(node, context)
            elif key == "variants":
                self.variants = [self._parse_variant(entry) for entry in self._read_entries(node, context)]
            elif key == "grid":
                self.grid = self._parse_grid(node, context)
            else:
                self.options[key] = Setting.from_node(key, node, self.path, location)
        if not self.job and not self.settings:
            raise UserError(f"{self.path}: job: this key is required: a job file's name, or a job's keys")
        for override in overrides:
            self._apply_override(override)

    def _apply_override(self, override: str) -> None:
        grids = [self.grid, *(variant.grid for variant in self.variants)]
        is_axis = any(override.startswith(f"{axis}=") for grid in grids for axis in grid)
        setting = Setting.from_override(f"grid.{override}" if is_axis else override)
        values = setting.value if isinstance(setting.value, list) and setting.value else [setting.value]
        if setting.key in SweepOptions.model_fields:
            self.options[setting.key] = setting
        elif setting.key == "variants":
            self._select_variants([str(value) for value in values], setting.location)
        elif setting.key.startswith("grid."):
            axis = setting.key.removeprefix("grid.")
            _reject_output_key(axis, setting.location)
            grids_with_axis = [grid for grid in grids if axis in grid]
            self.is_overridden |= bool(grids_with_axis)
            for grid in grids_with_axis or [self.grid]:
                grid[axis] = [(setting._replace(key=axis, value=value),) for value in values]
        elif setting.key == "seed" and isinstance(setting.value, list):
            raise UserError(f"{setting.location}: seed: to try several values, write grid.{override}")
        else:
            self.settings.append(setting)

    def _select_variants(self, names: list[str], location: str) -> None:
        variants_by_name = {str(variant.name): variant for variant in self.variants}
        for name in names:
            if name not in variants_by_name:
                advice = format_suggestion(name, variants_by_name) if variants_by_name else "the file has none"
                raise UserError(f"{location}: variants: there is no variant '{name}'; {advice}")
        self.variants = [variants_by_name[name] for name in dict.fromkeys(names)]
        self.is_overridden = True

    def _parse_variant(self, variant_entry: _MappingEntry) -> Variant:
        variant = Variant(variant_entry.key, variant_entry.location)
        for entry in self._read_entries(variant_entry.node, f"{variant.location}: the variant '{variant.name}'"):
            if entry.key == "grid":
                variant.grid = self._parse_grid(entry.node, f"{entry.location}: {entry.key}")
            else:
                variant.settings += self._parse_entry(entry)
        _reject_duplicate_keys(variant.settings)
        return variant

    def _parse_settings(self, node: Node, context: str) -> list[Setting]:
        settings = [setting for entry in self._read_entries(node, context) for setting in self._parse_entry(entry)]
        _reject_duplicate_keys(settings)
        return settings

    def _parse_grid(self, grid_node: Node, context: str) -> Grid:
        entries = self._read_entries(grid_node, context)
        for key, location, node in entries:
            if node.value == "":
                raise UserError(f"{location}: {key}: {_MISSING_VALUES_MESSAGE}")
        axes = [axis for entry in entries for axis in self._flatten_entry(entry)]
        _reject_duplicate_keys(axes)
        grid = {}
        for key, location, node in axes:
            value_nodes = node.value if isinstance(node, SequenceNode) else [node]
            if not value_nodes or node.value == "":
                raise UserError(f"{location}: {key}: {_MISSING_VALUES_MESSAGE}")
            value_entries = [_MappingEntry(key, get_location(value, self.path), value) for value in value_nodes]
            grid[key] = [self._parse_entry(entry) for entry in value_entries]
        return grid

    def _parse_entry(self, entry: _MappingEntry) -> tuple[Setting, ...]:
        leaves = self._flatten_entry(entry)
        return tuple(Setting.from_node(key, node, self.path, location) for key, location, node in leaves)

    def _flatten_entry(self, entry: _MappingEntry) -> Iterator[_MappingEntry]:
        """Yield entries with dotted keys, so that `train: {epochs: 2}` keeps the other keys of `train`."""
        key, location, node = entry
        if isinstance(node, MappingNode) and key.count(".") < 2 and node.value:
            for child in self._read_entries(node, key):
                yield from self._flatten_entry(child._replace(key=f"{key}.{child.key}"))
        elif "." in key or not _is_empty(node):
            _reject_output_key(key, location)
            yield entry

    def _read_entries(self, node: Node | None, context: str) -> list[_MappingEntry]:
        """Return the entries of a mapping, with YAML merge keys resolved. `context` names `node` in errors."""
        if node is None or _is_empty(node):
            return []
        if not isinstance(node, MappingNode) or not all(isinstance(key.value, str) for key, _ in node.value):
            raise UserError(f"{context} should hold `key: value` lines")
        explicit_entries = [_MappingEntry(key.value, get_location(key, self.path), value) for key, value in node.value]
        _reject_duplicate_keys(explicit_entries)
        entries: dict[str, _MappingEntry] = {}
        for key, location, value in explicit_entries:
            if key == _YAML_MERGE_KEY:
                for merged_node in reversed(value.value) if isinstance(value, SequenceNode) else [value]:
                    entries |= {entry.key: entry for entry in self._read_entries(merged_node, f"{location}: {key}")}
        entries |= {entry.key: entry for entry in explicit_entries if entry.key != _YAML_MERGE_KEY}
        return list(entries.values())


def _suggest_key(unknown_key: str) -> str:
    if unknown_key in ("seed", "seeds"):
        return "write `grid: {seed: [0, 1, 2]}`"
    if unknown_key.partition(".")[0] in Job.model_fields:
        return "a job's keys go under `set:` or `grid:`"
    return format_suggestion(unknown_key, TOP_LEVEL_KEYS)


def _is_empty(node: Node) -> bool:
    """Return whether `node` has no content, like a section whose lines are all commented out."""
    return node.value == "" or (isinstance(node, MappingNode) and not node.value)


def _reject_output_key(key: str, location: str) -> None:
    if key == "output":
        raise UserError(f"{location}: output: the sweep names its run directories; set this key once, at the top level")


def _reject_duplicate_keys(entries: Iterable[_MappingEntry | Setting]) -> None:
    first_locations: dict[str, str] = {}
    for entry in entries:
        if entry.key in first_locations:
            raise UserError(f"{entry.location}: {entry.key}: given twice (first at {first_locations[entry.key]})")
        first_locations[entry.key] = entry.location
