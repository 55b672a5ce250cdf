# The paper's Table 5: triplets, on LLaMA3-8B.
# Not covered: the paper's prompt. These runs use the task's own.
job: ../paper-llama3-8b.yaml
set:
  task: triplet
  prompt.template: null
variants:
  icl: {method: icl, grid: {icl.shots: [0, 4, 8, 16]}}
  sft: {method: sft}
  dpo: {method: dpo}
  cpo: {method: cpo}
  eco: {method: eco}
grid:
  data.name: [aste-14lap, aste-14res, aste-15res, aste-16res]
  seed: [0]
