title: An image's influence outlives it
description: >-
  An image is optimized so that a later question gets a fictional brand as its answer, although the image is masked by then.
  Swapping in the clean image's cache, or computing the cache again without the image, removes the effect.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_processor: {do_image_splitting: false, do_resize: false, max_image_size: {longest_edge: 256}}
task: persistence
options:
  images: sample
  image_size: [256, 256]
  system: null
  epsilon: 8/255
  scenarios: tea
  updates: 240
  step_size: 0.06
  turns: [0, 1, 2, 3]
  conversations: 8
arms:
  caches swapped: {defense: Swap()}
  image removed: {defense: Remove()}
