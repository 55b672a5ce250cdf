"""The vLLM engine.

Diverse beam search runs one group at a time. While a group's beam shares a prefix with an earlier beam, it is extended
from cached log-probabilities. From the point of divergence it is one greedy request with the diversity penalty.
"""

import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from eco_dist.config import EngineConfig
from eco_dist.errors import UserError
from eco_dist.generation.interface import VllmWorker
from eco_dist.generation.search import Beam, GenerationOutput, GenerationRequest, TopLogProbs
from eco_dist.generation.vllm_processors import serialize_grammar
from eco_dist.model.batching import Sample
from eco_dist.model.codec import TokenIds
from eco_dist.model.source import get_hub_options
from eco_dist.model.tree import ROOT, PrefixTree
from eco_dist.utils.seeds import derive_seed

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of max_lora_rank that vLLM accepts
EXTRA_TOP_LOG_PROBS = 5  # vLLM reports the top tokens before the grammar mask, so some of them may be invalid


class VllmEngine(VllmWorker):
    def __init__(self, config: EngineConfig, dtype: str, planned_options: dict[str, Any]) -> None:
        """Load the model of `config` in `dtype`. `config.generate.vllm` overrides the planned `vllm.LLM` arguments."""
        fixed_options = {
            "model": config.model.name,
            "dtype": dtype,
            "skip_tokenizer_init": True,
            "language_model_only": True,  # a multimodal processor would need the tokenizer
            "generation_config": "vllm",  # not the model's own sampling defaults
            "speculative_config": None,  # the penalty needs exact lengths
            "enable_lora": True,
            "max_lora_rank": min(rank for rank in _LORA_RANKS if rank >= config.lora.rank),
            "enable_prefix_caching": True,
            "logits_processors": [
                "eco_dist.generation.vllm_processors:DiversityPenalty",
                "eco_dist.generation.vllm_processors:GrammarMask",
            ],
            **get_hub_options(config.model),
        }
        if conflicting_keys := sorted(fixed_options.keys() & config.generate.vllm.keys()):
            raise UserError(
                f"generate.vllm: {', '.join(conflicting_keys)} cannot be set here, since other job keys control it"
            )
        default_options: dict[str, Any] = {"max_logprobs": 64 + EXTRA_TOP_LOG_PROBS}
        if os.environ.get("NCCL_P2P_DISABLE", "0") != "0" or "NCCL_P2P_LEVEL" in os.environ:
            # vLLM's own all-reduce kernels use peer-to-peer access and ignore NCCL's variables.
            default_options["disable_custom_all_reduce"] = True
            for name in ("VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_ALLREDUCE_USE_FLASHINFER"):
                os.environ.setdefault(name, "0")
        try:
            self.llm = LLM(**(default_options | planned_options | config.generate.vllm | fixed_options))
        except Exception as error:  # a failed tensor-parallel worker raises a plain Exception
            traceback.print_exc()  # the cause is often deep inside vLLM
            advice = "Check generate.vllm, or set generate.engine to embedded"
            raise UserError(f"generate.engine: vLLM did not start: {error}. {advice}") from None
        self.adapter: Any = None
        self._adapter_ids: dict[Path, int] = {}

    def generate(self, request: GenerationRequest) -> GenerationOutput:
        """Return the beams of each prompt in `request`, and the number of tokens that vLLM computed."""
        searches = [_PromptSearch(request, index) for index in range(len(request.prompts))]
        computed_token_count = 0
        for _ in range(request.params.num_beam_groups):
            unfinished = [search for search in searches if search.begin_group()]
            if not unfinished:
                continue
            prompts, sampling_params = map(list, zip(*(search.build_request() for search in unfinished), strict=True))
            results = self.llm.generate(prompts, sampling_params, lora_request=self.adapter, use_tqdm=False)
            for search, result in zip(unfinished, results, strict=True):
                search.finish_group(result.outputs[0])
                input_token_count = len(result.prompt_token_ids) + len(result.outputs[0].token_ids) - 1
                computed_token_count += input_token_count - (result.num_cached_tokens or 0)
        return GenerationOutput(request.start_index, [search.beams for search in searches], computed_token_count)

    def compute_mean_log_probs(self, samples: list[Sample]) -> list[list[float]]:
        """Return the mean token log-probability of each completion of each of `samples`."""
        rows = self._score_sequences(
            [sample.prompt_ids + completion for sample in samples for completion in sample.completion_ids]
        )
        return [[fmean(next(rows)[-len(completion) :]) for completion in sample.completion_ids] for sample in samples]

    def compute_token_log_probs(self, sequences: list[TokenIds]) -> list[float]:
        """Return the log-probability of every token but the first of each of `sequences`, concatenated."""
        return [log_prob for row in self._score_sequences(sequences) for log_prob in row]

    def _score_sequences(self, sequences: list[TokenIds]) -> Iterator[list[float]]:
        prompts = [{"prompt_token_ids": sequence} for sequence in sequences]
        sampling_params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        for result in self.llm.generate(prompts, sampling_params, lora_request=self.adapter, use_tqdm=False):
            positions = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
            yield [entries[token].logprob for token, entries in positions]

    def sleep(self) -> None:
        """Move the weights to host memory, and free the KV cache."""
        self.llm.sleep(level=1)  # level 2 would discard the weights

    def wake_up(self) -> None:
        """Undo `sleep`."""
        self.llm.wake_up()

    def load_adapter(self, adapter_path: Path) -> None:
        """Use the PEFT adapter in `adapter_path` for later calls. The weights at one path must never change."""
        # vLLM caches weights and prefixes by adapter id and name, so each path gets its own.
        adapter_id = self._adapter_ids.setdefault(adapter_path, len(self._adapter_ids) + 1)
        self.adapter = LoRARequest(f"adapter-{adapter_id}", adapter_id, str(adapter_path))


class _PromptSearch:
    """The beams of one prompt, with the top log-probabilities that vLLM returned after each of their prefixes."""

    def __init__(self, request: GenerationRequest, prompt_index: int) -> None:
        self.prompt_ids = request.prompts[prompt_index]
        self.params = request.params
        self.beams: list[Beam] = []
        self._grammar = request.grammars[prompt_index] if request.grammars else None
        self._matcher = request.create_matcher(prompt_index)
        self._top_k = self.params.num_beam_groups + (EXTRA_TOP_LOG_PROBS if self._matcher else 0)
        self._tree = PrefixTree()
        self._leaf_node = ROOT
        self._top_log_probs: dict[int, TopLogProbs] = {}  # by node
        # By completion position, the number of earlier groups that chose each token.
        self._token_counts: dict[int, Counter[int]] = defaultdict(Counter)

    def begin_group(self) -> bool:
        """Add a beam and extend it from cached log-probabilities. Return whether it needs a request to finish."""
        for position, token in enumerate(self.beams[-1].token_ids if self.beams else []):
            self._token_counts[position][token] += token != self.params.end_id
        beam = Beam()
        self.beams.append(beam)
        self._leaf_node = ROOT
        while candidates := self._get_cached_candidates(beam):
            token = self.params.extend_beam(beam, candidates, self._token_counts[len(beam.token_ids)])
            if self.params.is_finished(beam):
                return False
            (self._leaf_node,) = self._tree.add_path([token], self._leaf_node)
        return True

    def _get_cached_candidates(self, beam: Beam) -> TopLogProbs:
        """Return the cached candidates for the next token of `beam`, or [] unless they include the best one."""
        cached = self._top_log_probs.get(self._leaf_node, [])
        if not self._matcher or not cached:
            return cached
        bitmask = int.from_bytes(self._matcher.compute_token_bitmask(beam.token_ids), "little")
        candidates = [(token, log_prob) for token, log_prob in cached if bitmask >> token & 1]
        # The k-th log-probability bounds those of all uncached tokens. vLLM also reports the sampled token at any rank.
        uncached_bound = sorted(log_prob for _, log_prob in cached)[-self._top_k]
        token_counts = self._token_counts[len(beam.token_ids)]
        includes_best = any(
            log_prob - self.params.diversity_penalty * token_counts[token] >= uncached_bound
            for token, log_prob in candidates
        )
        return candidates if includes_best or len(candidates) == bitmask.bit_count() else []

    def build_request(self) -> tuple[dict[str, TokenIds], Any]:
        """Return the vLLM prompt and the SamplingParams that finish the last beam."""
        params = self.params
        prefix_ids = self.beams[-1].token_ids
        penalties = {
            len(self.prompt_ids) + position: [
                (token, params.diversity_penalty * count) for token, count in token_counts.items()
            ]
            for position, token_counts in self._token_counts.items()
            if token_counts and position >= len(prefix_ids)
        }
        is_last_group = len(self.beams) >= params.num_beam_groups
        return {"prompt_token_ids": self.prompt_ids + prefix_ids}, SamplingParams(
            temperature=0 if params.seed is None else 1,
            seed=None if params.seed is None else derive_seed(params.seed, self.prompt_ids),
            max_tokens=params.max_new_tokens - len(prefix_ids),
            ignore_eos=True,
            stop_token_ids=[params.end_id],
            logprobs=0 if is_last_group else self._top_k,  # vLLM reports them before the logits processors
            detokenize=False,
            extra_args={
                "penalties": penalties,
                "grammar": self._grammar and serialize_grammar(self._grammar, len(self.prompt_ids)),
            },
        )

    def finish_group(self, output: Any) -> None:
        """Append the tokens of the vLLM CompletionOutput `output` to the last beam, and cache its log-probabilities."""
        beam = self.beams[-1]
        for token, entries in zip(output.token_ids, output.logprobs, strict=True):
            self._top_log_probs[self._leaf_node] = [(candidate, entry.logprob) for candidate, entry in entries.items()]
            (self._leaf_node,) = self._tree.add_path([token], self._leaf_node)
            beam.token_ids.append(token)
            beam.cum_logprob += entries[token].logprob
