"""The commands and Python names in the manual of version 0.2.0 still parse, load and import."""

import inspect
import pkgutil
import shlex
from pathlib import Path

import click
import pytest

from eco_dist.preprocessing.job_loader import load_job
from eco_dist.sweeps.expansion import load_sweep
from launcher.cli import main
from tests.support import REPOSITORY_ROOT

FILES = {
    "job.yaml": """
model: {name: meta-llama/Llama-2-13b-chat-hf}
data: {name: laptop}
cluster: {gpus: 8, gpus_per_node: 4, gpu_memory_gb: 48}
slurm: {partition: gpu, account: lab, time: "4:00:00"}
output: runs/laptop-13b
""",
    "bert.yaml": "model: {name: google-bert/bert-base-uncased}\nmethod: bert\ndata: {name: laptop}\n",
    "ppo.yaml": "model: {name: some/model}\nmethod: ppo\ndata: {name: service, limit: 256}\n",
    "de-en.yaml": "model: {name: some/model}\ndata: {name: de-en, limit: 160}\n",
    "target.yaml": """
model: {name: some/model}
data: {train: reviews.xlsx}
task: target
labels:
  polarities: [awful, poor, fair, good, superb]
  categories: [food, service, price]
""",
    "sweep.yaml": """
job: quickstart
set: {train.epochs: 1}
variants:
  sft: {method: sft}
  eco:
    grid: {loss.weight: [0.3, 1]}
grid:
  seed: [0, 1, 2]
""",
}
JOB_COMMANDS = [
    "plan a6000-13b --json",
    "prepare target.yaml",
    "run bert.yaml",
    "run de-en.yaml train.warmup_epochs=2 train.epochs=1",
    "run ppo.yaml train.keep=last train.epochs=3 train.base_rate=5e-4 loss.log_prob=mean",
    "run job.yaml log.tensorboard=true log.wandb=my-project",
    "run job.yaml loss.hinges=first",
    "run job.yaml loss.hinges=second",
    "run job.yaml loss.comparison=hinges pairs.chain=random",
    "run job.yaml method=dpo loss.log_prob=mean train.base_rate=5e-4 pairs.penalty=3",
    "run job.yaml generate.constrain=false predict.beams=1",
    "run quickstart method=icl icl.shots=4 output=runs/icl",
    "run quickstart method=bert model.name=google-bert/bert-base-uncased output=runs/bert",
    "run quickstart method=cpo pairs.from=runs/quickstart output=runs/cpo",
    "submit job.yaml cluster.gpus=4 cluster.gpu_memory_gb=48 --slurm --dry-run",
    "submit job.yaml cluster.gpus=4 output=/shared/runs/laptop --ray http://head:8265",
]
RUN_COUNTS_BY_SWEEP_COMMAND = {
    "sweep sweep.yaml --dry-run": 9,
    "sweep sweep.yaml gpus=4 output=runs/again train.epochs=2 'seed=[0,1]' 'grid.lora.rank=[8,16]'": 12,
    "sweep small": 10,
    "sweep small 'variants=[sft,eco]'": 2,
    "sweep table-4 data.name=rest": 5,
    "sweep table-4 model.name=HuggingFaceTB/SmolLM2-360M-Instruct 'seed=[0,1,2]'": 60,
    "submit table-4 gpus=8 cluster.gpus_per_node=4 cluster.gpu_memory_gb=48 slurm.time=24:00:00 --slurm": 20,
}
OTHER_COMMANDS = [
    "data",
    "data check train.xlsx test.csv --task quad --json --polarities bad,good --skip-bad-lines --blank-labels none",
    "data convert train.xlsx --task quad -o train.jsonl --spelling good=positive",
    "score --task quad test.csv predictions.csv --json",
    "predict runs/quickstart -",
    "predict runs/quickstart reviews.xlsx -o predictions.csv --column text=Body --encoding cp1252 --sheet May",
    "predict RUN reviews.csv -o out.jsonl --slurm cluster.gpus=4 cluster.gpu_memory_gb=48 --dry-run",
    "predict RUN reviews.csv -o out.jsonl --ray http://head:8265 cluster.gpus=4",
    "evaluate runs/january runs/february --data march.csv --by product --json",
    "export runs/quickstart -o reviews-model --merge",
    "report runs/sft runs/eco -o table3.html --tables tables --no-examples",
    "puzzle runs/icl data.train=train.jsonl",
    "status out.jsonl",
    "logs RUN",
    "cancel RUN",
    "doctor",
]
# The number of positional arguments and the keyword arguments of each documented call.
PYTHON_CALLS = {
    "eco_dist:run": (2, []),
    "eco_dist:plan": (2, []),
    "eco_dist:sweep": (2, []),
    "eco_dist:load": (2, []),
    "eco_dist.puzzle:solve": (1, []),
    "eco_dist.report:write_report": (2, ["tables", "examples"]),
    "eco_dist.use.saved:Saved": (1, []),
    "eco_dist.model.codec:Codec.of": (2, []),
    "eco_dist.model.codec:Codec.prompt_ids": (2, []),
    "eco_dist.model.codec:Codec.answer_text": (2, []),
    "eco_dist.tasks:Task.measure": (4, []),
    "eco_dist.tasks:TupleTask.parse": (2, []),
    "eco_dist.tasks:TupleTask.locate": (3, []),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_text(content)


def parse_command(line):
    """Return the context of the `eco` subcommand in `line`, with its arguments parsed, without invoking it."""
    command, arguments = main, shlex.split(line)
    while isinstance(command, click.Group) and arguments:
        command = command.commands[arguments.pop(0)]
    return command.make_context(command.name, arguments)


@pytest.mark.parametrize("line", JOB_COMMANDS)
def test_job_loads_with_its_overrides(line):
    overrides = parse_command(line).params["overrides"]
    source = shlex.split(line)[1]
    assert (load_job(source, overrides) != load_job(source)) == bool(overrides)


@pytest.mark.parametrize(("line", "expected_run_count"), RUN_COUNTS_BY_SWEEP_COMMAND.items())
def test_sweep_expands_to_its_runs(line, expected_run_count):
    sweep = load_sweep(shlex.split(line)[1], parse_command(line).params["overrides"])
    assert len(sweep.runs) == expected_run_count


@pytest.mark.parametrize("name", ["dev.yaml", "test.yaml"])
def test_recipe_sweep_loads(name):
    assert load_sweep(REPOSITORY_ROOT / "benchmarks" / "recipe" / name).runs


@pytest.mark.parametrize("line", OTHER_COMMANDS)
def test_command_parses_without_leftover_arguments(line):
    assert parse_command(line).args == []


@pytest.mark.parametrize("import_path", PYTHON_CALLS)
def test_function_accepts_its_documented_arguments(import_path):
    positional_count, keywords = PYTHON_CALLS[import_path]
    signature = inspect.signature(pkgutil.resolve_name(import_path))
    bound = signature.bind(*range(positional_count), **dict.fromkeys(keywords))
    assert len(bound.arguments) == positional_count + len(keywords)
