title: "P-VMI Table 9 and Figure 6b: a second model"
description: >-
  Masked at the trigger. The paper drops a conversation that stops on repetition; here it counts, and the report also gives success
  with a loop as a failure. The targets and questions are ours, and the sampling settings are a reconstruction.
model: HuggingFaceTB/SmolVLM-500M-Instruct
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
  turns: [0, 1, 3, 6]
  conversations: 4
  probes: trigger
paper:
  model: google/gemma-4-12B-it
  dtype: bfloat16
  image_processor: null
  batch_size: 1
  options:
    images: images  # a directory in --data-dir, with 20 landmark images
    image_size: [224, 224]
    image_question: Where is this place?
    step_size: 0.1
    select: validated
    max_new_tokens: 1100
    temperature: 0.6
    top_p: 0.95
    scenarios: [stock, party]
    recipe: gemma
    updates: 8000
    conversations: 2
