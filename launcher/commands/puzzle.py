"""`eco puzzle`."""

import json
from pathlib import Path

import click

from launcher.commands.options import PATH, json_option, overrides_argument, redirect_prints_to_stderr


@click.command("puzzle")
@click.argument("run_directory", metavar="RUN", type=PATH)
@overrides_argument
@json_option
def run_puzzle(run_directory: Path, overrides: tuple[str, ...], as_json: bool) -> None:
    """Test whether a run's model can identify the least severe error."""
    from eco_dist.puzzle import solve
    from launcher.commands.tables import print_puzzle_results

    with redirect_prints_to_stderr():
        results = solve(run_directory, overrides)
    if as_json:
        click.echo(json.dumps(results))
    else:
        print_puzzle_results(results)
