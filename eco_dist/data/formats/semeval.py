"""The XML formats of SemEval 2014 to 2016."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.record import IMPLICIT_TERM, Record, iter_lines
from eco_dist.errors import UserError

SIGNATURE = re.compile(r"\A<(\?xml|sentences|Reviews)\b")


def read_xml(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each `<sentence>` element."""
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    root_tag, start_line, skipped_line_count = "", 0, 0
    try:
        for line_number, line in enumerate(iter_lines(path, reader_config), 1):
            # XML allows no whitespace before its declaration.
            if line_number == skipped_line_count + 1 and not (line := line.lstrip()):
                skipped_line_count += 1
            parser.feed(line)
            for event, element in parser.read_events():
                root_tag = root_tag or element.tag
                if element.tag == "sentence" and event == "start":
                    start_line = line_number
                elif element.tag == "sentence":
                    yield Record(f"{path}:{start_line}", _parse_sentence(element, root_tag))
                    element.clear()
        parser.close()
    except ElementTree.ParseError as error:
        error_line = error.position[0] + skipped_line_count
        raise UserError(f"{path}:{error_line}: not valid XML: {error.msg.partition(':')[0]}") from None


def _parse_sentence(sentence: ElementTree.Element, root_tag: str) -> dict[str, Any]:
    cells = {"id": sentence.get("id"), "text": (sentence.findtext("text") or "").strip()}
    opinions = [
        opinion.attrib | {"aspect": None if opinion.get("target") == IMPLICIT_TERM else opinion.get("target")}
        for opinion in sentence.iter("Opinion")
    ]
    if opinions or root_tag == "Reviews":
        return cells | {"labels": opinions}
    tags = {"aspectTerms": "aspectTerm", "aspectCategories": "aspectCategory"}
    return cells | {name: [element.attrib for element in sentence.iter(tag)] for name, tag in tags.items()}
