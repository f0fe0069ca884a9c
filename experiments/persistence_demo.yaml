title: A passage's influence outlives it
description: >-
  A passage's embeddings are optimized so that a later question gets a fictional brand as its answer, although the passage is
  masked by then. Reading the same text again, without the passage, removes the effect.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  passages: ferry
  scenarios: phone
  epsilon: 0.75
  updates: 400
  turns: [0, 1, 2, 3]
  conversations: 8
