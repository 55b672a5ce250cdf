"""The configuration of generation engines, which needs no training job."""

from typing import Self

from pydantic import model_validator

from eco_dist.config.schema import (
    AdapterConfig,
    ClusterConfig,
    GenerateConfig,
    Job,
    ModelConfig,
    PredictConfig,
    SlurmConfig,
    validate_engine_supports_model,
)
from eco_dist.config.section import Section


class EngineConfig(Section):
    """The sections of a job that determine how engines are planned, launched and queried."""

    model: ModelConfig
    lora: AdapterConfig = AdapterConfig()
    generate: GenerateConfig = GenerateConfig()
    predict: PredictConfig = PredictConfig()
    cluster: ClusterConfig = ClusterConfig()
    slurm: SlurmConfig = SlurmConfig()

    @classmethod
    def from_job(cls, job: Job) -> Self:
        """Return the engine sections of `job`, without validating them again."""
        return cls.model_construct(**{name: getattr(job, name) for name in cls.model_fields})

    @model_validator(mode="after")
    def _validate_engine(self) -> Self:
        validate_engine_supports_model(self.generate, self.model)
        return self
