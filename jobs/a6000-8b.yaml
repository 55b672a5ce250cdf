# 8B on one 48 GB GPU. `eco plan a6000-8b` shows the layout; cluster.gpus=N plans another count.
# The model is gated: accept its licence, then run `hf auth login`.
model: {name: meta-llama/Meta-Llama-3-8B-Instruct}
data: {name: laptop}
train: {batch_size: 16}
cluster: {gpus: 1, gpu_memory_gb: 48}
