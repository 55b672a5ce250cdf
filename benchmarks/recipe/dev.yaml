# What the default recipe was chosen from, scored on dev alone. docs/benchmarks.md has the figures.
job:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  evaluate: {split: dev}
  train: {epochs: 1, keep: last}
variants:
  sft: {method: sft}
  sft-mean: {method: sft, loss.log_prob: mean}
  sft-mean-slow: {method: sft, loss.log_prob: mean, train.base_rate: 5.0e-4}
  sft-fast: {method: sft, train.base_rate: 2.0e-3}
  sft-bare: {method: sft, prompt.template: bare.jinja}
  softmax: {method: eco}
  softmax-light: {loss.weight: 0.3}
  softmax-two-errors: {pairs.chain: graded}
  softmax-penalty-3: {pairs.penalty: 3}
  hinges: {loss.comparison: hinges}
  first-hinge: {loss.hinges: first}
  graded: {method: "losses.py:graded", pairs.chain: all}
  risk: {method: "losses.py:risk", pairs.chain: all}
  whole: {method: "losses.py:whole", pairs.chain: all}
  sft-two-rounds: {method: sft, train.epochs: 2}
  softmax-two-rounds: {train.epochs: 2}
  softmax-two-rounds-anew: {train.epochs: 2, pairs.every: 1}
grid:
  data.name: [service, asqp-rest15]
output: runs/recipe-dev
