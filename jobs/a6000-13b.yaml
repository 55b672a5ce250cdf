# 13B on four 48 GB GPUs. `eco plan a6000-13b` shows the layout; cluster.gpus=N plans another count.
# The model is gated: accept its licence, then run `hf auth login`.
model: {name: meta-llama/Llama-2-13b-chat-hf}
data: {name: laptop}
train: {batch_size: 32}
cluster: {gpus: 4, gpu_memory_gb: 48}
