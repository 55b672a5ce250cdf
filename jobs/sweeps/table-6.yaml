# The paper's Table 6: quads, on LLaMA3-8B.
# Not covered: the paper's prompt. These runs use the task's own.
job: ../paper-llama3-8b.yaml
set:
  task: quad
  prompt.template: null
variants:
  icl: {method: icl, grid: {icl.shots: [0, 4, 8, 16]}}
  sft: {method: sft}
  dpo: {method: dpo}
  cpo: {method: cpo}
  eco: {method: eco}
grid:
  data.name: [acos-laptop, acos-rest, asqp-rest15, asqp-rest16]
  seed: [0]
