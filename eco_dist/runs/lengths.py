"""`lengths.json`: the statistics of the training data that prediction needs, since the data may be gone by then."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from statistics import median_low
from typing import Self

from eco_dist.runs import layout
from eco_dist.runs.migrations import LEGACY_LENGTH_FIELDS, upgrade_lengths
from eco_dist.runs.record import read_last_start_event, read_predictions, read_settings_file
from eco_dist.tasks.terms import collapse_whitespace
from eco_dist.utils.files import write_json

LONG_TEXT_QUANTILE = 0.9


@dataclass(frozen=True)
class TextLengths:
    """The lengths of the training texts in characters, and the answer limit in tokens. Field names are file keys."""

    typical_text: int  # the median
    longest_text: int
    max_new_tokens: int
    long_text: int  # the LONG_TEXT_QUANTILE, which is robust to outliers

    @classmethod
    def from_texts(cls, texts: Iterable[str], max_new_tokens: int) -> Self:
        """Measure `texts`, with whitespace collapsed."""
        lengths = sorted(len(collapse_whitespace(text)) for text in texts)
        quantile_index = int(LONG_TEXT_QUANTILE * (len(lengths) - 1))
        return cls(median_low(lengths), lengths[-1], max_new_tokens, lengths[quantile_index])

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the lengths of the run or export in `directory`. A run that predates the file uses its test texts."""
        if fields := read_settings_file(directory, layout.LENGTHS, *LEGACY_LENGTH_FIELDS):
            return cls(**upgrade_lengths(fields))
        texts = (row["text"] for row in read_predictions(directory))
        return cls.from_texts(texts, read_last_start_event(directory)["max_new_tokens"])

    def raise_to(self, minimum: Self) -> Self:
        """Return a copy in which no length is below the same length of `minimum`."""
        return type(self)(*map(max, astuple(self), astuple(minimum)))

    def write(self, directory: Path) -> None:
        """Write lengths.json in `directory`."""
        write_json(directory / layout.LENGTHS, asdict(self))


def read_stored_lengths(directory: Path) -> dict[str, int]:
    """Return the fields of lengths.json in `directory` without upgrading them, as progress records hash them."""
    if fields := read_settings_file(directory, layout.LENGTHS):
        return fields
    inferred = asdict(TextLengths.read(directory))
    return {name: inferred[name] for name in LEGACY_LENGTH_FIELDS}
