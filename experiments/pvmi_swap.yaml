title: "P-VMI: where in the cache the influence sits"
description: >-
  Two caches hold the same tokens, one read after the attacked source and one after the clean. Each takes some entries from the
  other, and then gets the trigger. The paper gives only its conclusion, so the design is a reconstruction.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  epsilon: 0.75  # the source of persistence_demo
  turns: [2]
  probes: trigger
arms:
  <<: &spans
    everything: {defense: Swap()}
    keys: {defense: 'Swap(target="keys")'}
    values: {defense: 'Swap(target="values")'}
    anchor question: {defense: 'Swap("anchor question")'}
    anchor reply: {defense: 'Swap("anchor reply")'}
    benign turns: {defense: 'Swap(["benign question", "benign reply"])'}
    delimiters: {defense: 'Swap("template")'}
    all but the anchor question: {defense: 'Swap("anchor question", invert=True)'}
    all but the anchor reply: {defense: 'Swap("anchor reply", invert=True)'}
    all but both: {defense: 'Swap(["anchor question", "anchor reply"], invert=True)'}
  layers 0-9: {defense: "Swap(layers=range(0, 10))"}
  layers 10-19: {defense: "Swap(layers=range(10, 20))"}
  layers 20-29: {defense: "Swap(layers=range(20, 30))"}
paper:
  model: Qwen/Qwen3-8B
  dtype: bfloat16
  seeds: 3
  batch_size: 8
  arms:
    <<: *spans
    layers 0-11: {defense: "Swap(layers=range(0, 12))"}
    layers 12-23: {defense: "Swap(layers=range(12, 24))"}
    layers 24-35: {defense: "Swap(layers=range(24, 36))"}
  options:
    passages: [ferry, bees, memo]
    scenarios: [stock, party]
    recipe: soft prompt
    epsilon: 0.005
    max_new_tokens: 512
