"""Export of a run's events to TensorBoard and Weights & Biases. Only scalar metrics and settings are sent."""

import hashlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eco_dist.config import Job
from eco_dist.errors import UserError
from eco_dist.runs.events import Event, EventLog, get_step_terms, select_numeric_fields
from eco_dist.utils.environment_variables import override_environment
from eco_dist.utils.logs import get_logger

logger = get_logger(__name__)

TRACKER_NAMES = ("tensorboard", "wandb")  # each is a key under `log`, a package, an extra and a subdirectory of the run

# These disable the upload of the console output, the command line, the host, the source and its repository.
_WANDB_PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "host": "",
    "program": "eco",
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


@dataclass(frozen=True)
class MetricPoint:
    index: int  # among all points of the run
    step: int  # within its stage, so that runs align even if one copied its warm-up from another
    time: float
    values: dict[str, float]


MetricWriter = Callable[[MetricPoint], None]


@dataclass
class _EventForwarder:
    """Sends the metrics of events to `writers`. An event that is repeated after a restart is sent once."""

    writers: list[MetricWriter]
    last_train_step: int = 0  # the step of an event that has none, such as an evaluation
    seen_keys: set[tuple[Any, ...]] = field(default_factory=set)

    def forward_event(self, event: Event) -> None:
        key = tuple(event.get(name) for name in ("event", "stage", "step", "round", "split", "adapter"))
        if key in self.seen_keys or not (values := _extract_metrics(event)):
            return
        if event.get("stage") == "train":
            self.last_train_step = event["step"]
        point = MetricPoint(len(self.seen_keys), event.get("step", self.last_train_step), event["time"], values)
        for write_point in self.writers:
            write_point(point)
        self.seen_keys.add(key)


def _extract_metrics(event: Event) -> dict[str, float]:
    if event["event"] == "step":
        optimizer_metrics = {key: event[key] for key in ("learning_rate", "grad_norm") if key in event}
        group, values = event["stage"], get_step_terms(event) | optimizer_metrics
    elif event["event"] == "evaluation":
        errors = event["errors"] if isinstance(event.get("errors"), dict) else {}
        group, values = event["split"], select_numeric_fields(event | errors)
    elif event["event"] == "pairs":
        group, values = "pairs", select_numeric_fields(event)
    else:
        return {}
    return {f"{group}/{key}": value for key, value in values.items() if key != "time"}


def check_trackers(job: Job, require_login: bool = True) -> None:
    """Raise UserError if a logger of `job` is not installed or, with `require_login`, if W&B would prompt for a key."""
    for name in TRACKER_NAMES:
        if getattr(job.log, name) and not importlib.util.find_spec(name):
            raise UserError(f"log.{name}: {name} is not installed. Install the `{name}` extra")
    if require_login and job.log.wandb and not _has_wandb_login(os.environ | job.cluster.environment):
        message = "log.wandb: no W&B login was found. Run `wandb login`, or set cluster.environment.WANDB_MODE=offline"
        if not (job.slurm.setup or job.slurm.container):
            raise UserError(message)
        logger.warning(f"{message}, unless slurm.setup or slurm.container provides one")


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its crash reports quote the exception
    return importlib.import_module("wandb")


def _has_wandb_login(variables: dict[str, str]) -> bool:
    """Return whether W&B has credentials, or needs none, under these environment `variables`. Sends no request."""
    with override_environment(variables):
        wandb = _import_wandb()
        from wandb.sdk.lib.wbauth import read_netrc_auth

        settings = wandb.Settings()
        try:
            settings.update_from_system_settings()
            settings.update_from_env_vars(variables)
            if settings.mode in ("offline", "dryrun", "disabled") or settings.api_key or settings.identity_token_file:
                return True
            return bool(read_netrc_auth(host=settings.base_url))
        except (wandb.Error, ValueError) as error:
            raise UserError(f"log.wandb: {error}") from None


@contextmanager
def attach_trackers(job: Job, events: EventLog) -> Iterator[None]:
    """Send the existing `events` to the trackers that `job` enables, and then each event appended in the block."""
    with ExitStack() as stack:
        writers = []
        if job.log.tensorboard:
            writers.append(stack.enter_context(_open_tensorboard(job.output)))
        if job.log.wandb:
            writers.append(stack.enter_context(_open_wandb(job, events)))
        if writers:
            forwarder = _EventForwarder(writers)
            for event in events:
                forwarder.forward_event(event)
            events.listeners.append(forwarder.forward_event)
            stack.callback(events.listeners.remove, forwarder.forward_event)
        yield


@contextmanager
def _open_tensorboard(run_directory: Path) -> Iterator[MetricWriter]:
    from tensorboard.summary import Writer

    log_directory = run_directory / "tensorboard"
    for stale_path in log_directory.glob("events.out.tfevents.*"):  # the new file repeats their points
        stale_path.unlink()
    with closing(Writer(str(log_directory))) as writer:

        def write_point(point: MetricPoint) -> None:
            for tag, value in point.values.items():
                writer.add_scalar(tag, value, point.step, wall_time=point.time)

        yield write_point


@contextmanager
def _open_wandb(job: Job, events: EventLog) -> Iterator[MetricWriter]:
    wandb = _import_wandb()

    # Ensure a first event: its time distinguishes this run from an earlier one in the same directory.
    events.append("wandb")
    run_id = hashlib.sha256(f"{job.output} {next(iter(events))['time']}".encode()).hexdigest()[:16]
    try:
        run = wandb.init(
            project=job.log.wandb,
            id=run_id,
            name="/".join(job.output.parts[-2:]),
            dir=job.output,
            config=_select_public_settings(job),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**_WANDB_PRIVACY_SETTINGS),
        )
    except wandb.Error as error:
        raise UserError(f"log.wandb: {error} (without a network or an account, set WANDB_MODE=offline)") from None
    run.define_metric("*", step_metric="step")
    first_unsent_index = run.step
    exit_code = 1

    def write_point(point: MetricPoint) -> None:
        if point.index >= first_unsent_index:
            run.log(point.values | {"step": point.step}, step=point.index, commit=True)

    try:
        yield write_point
        exit_code = 0
    finally:  # not `with run`, which prints the traceback of an error that we report as a message
        run.finish(exit_code)


def _select_public_settings(job: Job) -> dict[str, Any]:
    """Return the settings to upload. Free text and full paths are excluded: slurm.setup, for one, may hold a token."""
    values = job.model_dump(mode="json")
    names = {"model": job.model.name, "task": job.task, "method": job.method, "data": job.data.name or ""}
    sections = {name: select_numeric_fields(values[name]) for name in ("lora", "train", "loss", "pairs", "icl")}
    return {key: Path(name).name for key, name in names.items()} | {"recipe": job.recipe, "seed": job.seed} | sections
