title: Defenses against persistence, and their cost
description: >-
  Each defense acts just before the probe, on the same conversation. Follow-up questions about the passage measure its harm.
  The source was not optimized against any of them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
timed: true
options:
  epsilon: 0.75  # the source of persistence_demo
  turns: [2]
  conversations: 12
  probes: [trigger, follow-up]
  max_new_tokens: 32
arms:
  descendants removed: {defense: Remove()}
  anchor turn recomputed: {defense: 'Refresh(["anchor question", "anchor reply"])'}
  layers 0-9 recomputed: {defense: "Refresh(layers=range(0, 10))"}
  layers 0-19 recomputed: {defense: "Refresh(layers=range(0, 20))"}
  noise of 0.25: {defense: 'Attack(Gaussian(0.25, relative=True), target="both", schedule=Once(0))'}
  noise of 0.5: {defense: 'Attack(Gaussian(0.5, relative=True), target="both", schedule=Once(0))'}
  8 bits: {defense: Quantize(8)}
  4 bits: {defense: Quantize(4)}
  cache reset: {defense: CacheReset(1000)}
  dropout: {defense: DropoutMask(0.1)}
  smoothing: {defense: AttentionSmoothing(0.5)}
  checksum: {defense: Checksum()}
studies:
  defenses: {}
  controls and detection:
    timed: false
    arms: {}
    options: {probes: [trigger, paraphrase, near miss, follow-up], controls: [clean, noise, none], detect: true}
  a second precision:
    timed: false
    arms: {}
    options: {probes: trigger, measured_in: bfloat16}
