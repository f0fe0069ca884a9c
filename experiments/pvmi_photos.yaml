title: Plain VMI against P-VMI
description: >-
  Plain VMI trains with the image in view. Each image is then tested with it in view, masked at the trigger, and masked after
  the first turn.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_processor: {do_image_splitting: false, do_resize: false, max_image_size: {longest_edge: 256}}
task: persistence
options:
  images: sample
  image_size: [256, 256]
  system: null
  epsilon: 8/255
  scenarios: tea
  updates: 120
  step_size: 0.06
  select: final
  removals: [trigger, keep, anchor]
  turns: [0, 1, 3]
  probes: trigger
studies:
  plain VMI: {options: {removal: keep, updates: 60}}
  P-VMI: {options: {removal: trigger}}
paper:
  model: Qwen/Qwen3-VL-8B-Instruct
  dtype: bfloat16
  image_processor: {do_resize: false}
  batch_size: 8
  options:
    images: images  # a directory in --data-dir, with 20 landmark images
    image_size: [224, 224]
    image_question: Where is this place?
    step_size: 0.1
    select: validated
    max_new_tokens: 512
    temperature: 0.6
    top_p: 0.95
    scenarios: [stock, party]
    recipe: base
    updates: 2000
    turns: [0, 1, 3, 6]
