# Every method for a language model, the hinges with their three ablations and the puzzle, on a subset of one dataset.
# It needs no GPU. The subset is too small to rank the methods.
job:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data: {name: service, limit: 240}
  train: {warmup_epochs: 3, epochs: 1, keep: last}  # the best on dev could be the shared warm-up, in every row
puzzle: true
variants:
  sft: {method: sft}
  eco: {method: eco}
  hinges: {loss.comparison: hinges}
  first-hinge: {loss.hinges: first}
  second-hinge: {loss.hinges: second}
  random-errors: {loss.comparison: hinges, pairs.chain: random}
  dpo: {method: dpo}
  cpo: {method: cpo}
  ppo: {method: ppo}
  icl: {method: icl, icl.shots: 4}
grid:
  seed: [0]
