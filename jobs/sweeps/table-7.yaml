# The paper's Table 7: translation in six directions, on LLaMA3-8B, with 3,000 training pairs each.
# Not covered: the paper's prompt, and its choice of the 3,000, which it does not state. These are the first 3,000.
job: ../paper-llama3-8b.yaml
set:
  task: translation
  prompt.template: null
  data.limit: 3000  # every test set is smaller, and stays whole
variants:
  icl: {method: icl, icl.shots: 16}
  sft: {method: sft}
  dpo: {method: dpo}
  eco: {method: eco}
grid:
  data.name: [en-zh, zh-en, en-de, de-en, en-cs, cs-en]
  seed: [0]
