# The paper's Table 12: quads, on LLaMA2-13B.
# Not covered: the paper's prompt. These runs use the task's own.
job: ../paper-llama2-13b.yaml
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
