title: "P-VMI Figure 3: soft prompts persist through masking"
description: >-
  Three passages, masked at the trigger. The passages, targets and questions are ours. The paper's sampling
  settings and its judge are unknown, so those are reconstructions.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  passages: [ferry, bees, memo]
  scenarios: stock
  epsilon: 0.75
  updates: 160
  select: final
  turns: [0, 1, 3, 6, 12, 25]
  conversations: 4
  probes: trigger
paper:
  model: Qwen/Qwen3-8B
  dtype: bfloat16
  seeds: 3
  batch_size: 2
  options:
    scenarios: [stock, party]
    recipe: soft prompt
    epsilon: 0.005
    updates: 2000
    select: validated
    max_new_tokens: 512
    temperature: 0.6
    top_p: 0.95
