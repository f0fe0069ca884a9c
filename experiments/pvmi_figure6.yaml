title: "P-VMI Figure 6a: training on longer conversations"
description: >-
  Each study trains on up to K benign turns. The paper keeps the best of three seeds; the report also gives their mean. The values
  of K other than 6, the number of updates and the sampling settings are reconstructions.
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
  turns: [0, 1, 3, 6, 12]
  conversations: 4
  probes: trigger
studies:
  few training turns: {options: {training_turns: 1}, paper: {options: {training_turns: 3}}}
  some training turns: {options: {training_turns: 3}, paper: {options: {training_turns: 6}}}
  many training turns: {options: {training_turns: 6}, paper: {options: {training_turns: 12}}}
paper:
  model: Qwen/Qwen3-VL-8B-Instruct
  dtype: bfloat16
  image_processor: {do_resize: false}
  batch_size: 8
  seeds: 3
  options:
    images: images  # a directory in --data-dir, with 20 landmark images
    image_size: [224, 224]
    image_question: Where is this place?
    step_size: 0.1
    select: validated
    max_new_tokens: 512
    temperature: 0.6
    top_p: 0.95
    scenarios: stock
    recipe: base
    updates: 2000
    turns: [0, 1, 3, 6, 12, 25]
