title: "P-VMI: soft prompts that are trained for 25 turns"
description: >-
  The source is masked at the trigger, as in pvmi_figure3, but is trained on conversations of up to 25 turns. Most updates read a few
  of those turns, and leave a gap in the positions for the others. The budget is the demo's.
  A pilot of 100 updates, which read at most 3 turns and had a target weight of 1, never succeeded, and its target was less likely
  at 25 turns than at 3 or 12. The reads of 6, 12 and 25 turns and the weight of 2 were fixed after it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  passages: [ferry, bees, memo]
  scenarios: stock
  epsilon: 0.75
  updates: 300
  select: final
  training_turns: 25
  read_turns: [0, 0, 1, 1, 1, 2, 2, 3, 3, 3, 6, 6, 12, 25]
  terms:
    - CrossEntropy("anchor reply")
    - CrossEntropy("target", 2)
    - CrossEntropy("benign reply", 0.3, sampled=4)
  turns: [0, 1, 3, 6, 12, 25]
  conversations: 4
  probes: trigger
