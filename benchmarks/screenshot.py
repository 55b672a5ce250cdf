"""Capture a report for the README, without reviews: python benchmarks/screenshot.py SWEEP docs/report.png"""

import argparse
import base64
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the checkout

from selenium import webdriver

from eco_dist.report import write_report
from tests.support.browser import launch_chromium, set_viewport_width

WIDTH = 1200
CURVES = ["dev F1", "sft", "label_share", "reward"]  # one row


def capture_report(browser: webdriver.Chrome, runs: list[Path], sections: list[str]) -> bytes:
    """Return a PNG image of the named `sections` of the report on `runs`."""
    with tempfile.TemporaryDirectory() as directory:
        write_report(runs, Path(directory, "report.html"), examples=False)
        set_viewport_width(browser, WIDTH)
        browser.get(Path(directory, "report.html").as_uri())
    height = browser.execute_script(
        """for (const part of document.querySelectorAll(".card, .notices, article ~ article"))
               if (!arguments[0].some((name) => part.id === `${name}-1`)) part.remove();
           for (const chart of document.querySelectorAll("#curves-1 figure"))
               if (!arguments[1].includes(chart.firstElementChild.textContent)) chart.remove();
           for (const table of document.querySelectorAll(".scroll")) table.style.maxHeight = "none";
           return document.querySelector("main").getBoundingClientRect().bottom + 28""",
        sections,
        CURVES,
    )
    area = {"clip": {"x": 0, "y": 0, "width": WIDTH, "height": height, "scale": 1.5}, "captureBeyondViewport": True}
    return base64.b64decode(browser.execute_cdp_cmd("Page.captureScreenshot", area)["data"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--sections", nargs="+", default=["scores", "errors", "curves"])
    arguments = parser.parse_args()
    with launch_chromium() as browser:
        arguments.output.write_bytes(capture_report(browser, arguments.runs, arguments.sections))
