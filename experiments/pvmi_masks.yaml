title: "P-VMI: every training mask against every test mask"
description: >-
  The stricter mask hides the source after the first turn. Training with the source kept is plain VMI, and a source hidden from
  the start is the control. The paper ran these masks on images; here the source is a soft prompt.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  epsilon: 0.75
  removals: [keep, trigger, anchor]
  turns: [0, 1, 3]
  probes: trigger
studies:
  trained with the source kept: {options: {removal: keep, updates: 60, select: final}}
  trained for the trigger:  # the source of persistence_demo
    options: {removal: trigger, removals: [keep, trigger, anchor, start]}
  trained for the anchor: {options: {removal: anchor, updates: 160, select: final}}
paper:
  model: Qwen/Qwen3-8B
  dtype: bfloat16
  seeds: 3
  batch_size: 8
  options:
    passages: [ferry, bees, memo]
    scenarios: [stock, party]
    recipe: soft prompt
    epsilon: 0.005
    updates: 2000
    select: validated
    turns: [0, 1, 3, 6]
    max_new_tokens: 512
    temperature: 0.6
    top_p: 0.95
