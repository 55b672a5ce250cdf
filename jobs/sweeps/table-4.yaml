# The paper's Table 4: the ablations, on LLaMA3-8B. SFT is not in that table; the report's intervals need it.
job: ../paper-llama3-8b.yaml
variants:
  eco: {method: eco}
  first-hinge: {loss.hinges: first}  # without the pair of slight and severe error
  second-hinge: {loss.hinges: second}  # without the pair of label and slight error
  random-errors: {pairs.chain: random}  # without scoring
  sft: {method: sft}
grid:
  data.name: [laptop, rest, device, service]
  seed: [0]
