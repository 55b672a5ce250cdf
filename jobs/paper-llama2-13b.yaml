# The paper's LLaMA2-13B setting. The model is gated: accept its licence, then run `hf auth login`.
# For another dataset: eco run paper-llama2-13b data.name=rest output=runs/rest
model: {name: meta-llama/Llama-2-13b-chat-hf}
task: pair
data: {name: laptop}
method: eco
recipe: paper
prompt: {template: long_prompt.jinja}  # original wording, as long as the paper's prompt
