# A complete ECO run on the sample reviews. It needs no GPU.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
task: pair
data:
  train: sample/train.jsonl
  dev: sample/dev.jsonl
  test: sample/test.jsonl
method: eco
train: {warmup_epochs: 2, epochs: 2, batch_size: 8}
output: runs/quickstart
