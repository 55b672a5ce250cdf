# 70B on eight 48 GB GPUs. `eco plan a6000-70b` shows the layout; cluster.gpus=N plans another count.
# The model is gated: accept its licence, then run `hf auth login`.
model: {name: meta-llama/Meta-Llama-3-70B-Instruct}
data: {name: laptop}
train: {batch_size: 64}
cluster: {gpus: 8, gpu_memory_gb: 48}
