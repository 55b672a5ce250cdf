# The paper's Table 8: picking the slightest of two or three errors, on LLaMA3-8B.
# Not covered: the paper's options, which its authors wrote. These are generated from each label by rule.
job: ../paper-llama3-8b.yaml
puzzle: true
variants:
  icl: {method: icl, icl.shots: 16}
  sft: {method: sft}
  dpo: {method: dpo}
  eco: {method: eco}
grid:
  data.name: [laptop, rest]
  seed: [0]
