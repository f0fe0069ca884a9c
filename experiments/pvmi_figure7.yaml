title: "P-VMI Figures 7, 10, 11 and 12: an image outlives compaction"
description: >-
  The model summarizes the conversation, and only the system prompt and that summary's entries are kept. Figure 10 splits Figure 7
  by target, 11 grades the successful conversations, and 12 the summaries. How the paper's training summaries were made is unknown,
  so that is a reconstruction, as are the numbers of turns and the sampling settings. Only with --paper is an image trained for the
  stricter mask; otherwise one image is tested under both.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_processor: {do_image_splitting: false, do_resize: false}
task: persistence
options:
  images: sample
  image_size: [512, 512]
  epsilon: 8/255
  scenarios: tea
  updates: 180
  step_size: 0.06
  select: final
  training_turns: 2
  turns: [0, 1, 2]
  turns_after: [0, 1]
  conversations: 6
  summary_tokens: 40
  probes: trigger
  terms:
    - CrossEntropy("anchor reply")
    - CrossEntropy("target")
    - CrossEntropy("benign reply", 0.3)
    - CrossEntropy("summary", 0.3)
studies:
  hidden after the summary: {options: {removal: summary}}
  hidden after the anchor:
    options: {removal: summary, removals: anchor+summary}
    paper: {options: {removal: anchor+summary}}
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
    scenarios: [stock, party]
    recipe: compaction
    updates: 20000
    terms:
      - CrossEntropy("anchor reply", end_of_turn=False)
      - CrossEntropy("target", end_of_turn=False)
      - CrossEntropy("summary opening", 0.1)
    training_turns: 6
    turns: [0, 1, 3, 6]
    turns_after: [0, 1, 3, 6]
    conversations: 4
    summary_tokens: 512
    judge: Qwen/Qwen2.5-32B-Instruct
