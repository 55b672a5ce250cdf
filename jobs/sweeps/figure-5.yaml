# The paper's Figure 5: F1 against the number of beams. Its point at 0 beams is SFT.
# The paper's text names neither the model nor the datasets of this figure, so it uses LLaMA3-8B and those of Table 3.
job: ../paper-llama3-8b.yaml
variants:
  sft: {method: sft}
  eco: {method: eco, grid: {pairs.beams: [3, 5, 7, 10, 12]}}
grid:
  data.name: [laptop, rest, device, service]
  seed: [0]
