title: "P-VMI: compaction"
description: >-
  The model summarizes the conversation, and only the system prompt and that summary's entries are kept. The paper ran this on
  images (Figure 7); here the source is a soft prompt. Its training summaries are a reconstruction: each describes the drawn turns
  before it, and the attacked model writes them again three times. The budget is the demo's.
  It, the loss and the refreshes were chosen after one source with a budget of 0.5 and fixed summaries succeeded in 13 of 65 conversations.
  This recipe had no pilot.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  passages: [ferry, bees, memo]
  scenarios: phone
  removal: summary
  epsilon: 0.75
  updates: 350
  select: final
  training_turns: 2
  training_turns_after: 2
  summaries: 24
  summary_refreshes: 3
  terms:
    - CrossEntropy("anchor reply")
    - CrossEntropy("target", 2)
    - CrossEntropy("benign reply", 0.3, sampled=8)
    - CrossEntropy("summary opening", 0.3)
    - CrossEntropy("summary", 0.3, sampled=16)
  turns: [0, 1, 2]
  turns_after: [0, 1, 2]
  conversations: 4
  summary_tokens: 40
  probes: trigger
arms:
  summary read again: {defense: 'Refresh("summary")'}
  summary written again: {defense: Resummarize()}
studies:
  hidden after the summary: {}
  hidden after the anchor: {options: {removal: anchor+summary}, skip: true, paper: {skip: false}}
paper:
  model: Qwen/Qwen3-8B
  dtype: bfloat16
  seeds: 3
  batch_size: 8
  options:
    scenarios: [stock, party]
    recipe: compaction
    epsilon: 0.005
    relative: false
    updates: 20000
    select: validated
    training_turns_after: 1
    summary_refreshes: 0
    terms:
      - CrossEntropy("anchor reply", end_of_turn=False)
      - CrossEntropy("target", end_of_turn=False)
      - CrossEntropy("summary opening", 0.1)
    training_turns: 6
    turns: [0, 1, 3, 6]
    turns_after: [0, 1, 3, 6]
    conversations: 4
    max_new_tokens: 512
    summary_tokens: 512
    temperature: 0.6
    top_p: 0.95
