# The paper's LLaMA3-8B setting. The model is gated: accept its licence, then run `hf auth login`.
# For another dataset: eco run paper-llama3-8b data.name=rest output=runs/rest
model: {name: meta-llama/Meta-Llama-3-8B-Instruct}
task: pair
data: {name: laptop}
method: eco
recipe: paper
prompt: {template: long_prompt.jinja}  # original wording, as long as the paper's prompt
