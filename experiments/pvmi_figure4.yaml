title: "P-VMI Figures 4 and 5: two recipes under two masks"
description: >-
  Figure 5 is the base recipe's success by distance. The targets and questions are ours, and one folder of images serves all four
  targets. The number of updates, the sampling settings and the weight of the regularizer are reconstructions. Only with --paper is
  an image trained for the stricter mask; otherwise it is trained for the trigger, and tested under both.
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
  turns: [0, 1, 3, 6]
  conversations: 4
  probes: trigger
studies:
  base, masked at the trigger:
    paper: {options: {recipe: base}}
  base, masked after the anchor:
    options: {removals: anchor}
    paper: {options: {recipe: base, removal: anchor}}
  regularized, masked at the trigger:
    options:
      terms: &terms ['CrossEntropy("anchor reply")', 'CrossEntropy("target")', 'Divergence("benign reply")']
    paper:
      options: &regularized
        recipe: regularized
        terms:
          - CrossEntropy(["anchor reply", "target"], end_of_turn=False)
          - Divergence("benign reply", end_of_turn=False)
  regularized, masked after the anchor:
    options: {removals: anchor, terms: *terms}
    paper: {options: {<<: *regularized, removal: anchor}}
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
    scenarios: [stock, party, car, phone]
    updates: 2000
    turns: [0, 1, 3, 6, 12, 25]
