title: Cache defenses, and sources that are optimized against them
description: >-
  Each defense disturbs the cache from the probe's first token on. The first study's source is trained without any; each other one is
  trained through the defense that it then meets, with the same budget and number of updates. The defenses are those that left
  a few successes in pvmi_defenses. The shortest passage and target were chosen for their cost, and the budget is the demo's.
  The number of updates was chosen after timing one, and the target's weight after the pilot of pvmi_distance.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: persistence
options:
  passages: pier
  scenarios: tea
  epsilon: 0.75
  updates: 200
  select: final
  training_turns: 1
  terms:
    - CrossEntropy("anchor reply")
    - CrossEntropy("target", 2)
    - CrossEntropy("benign reply", 0.3, sampled=8)
  turns: [1]
  conversations: 12
  probes: trigger
studies:
  unaware:
    arms:
      4 bits: {defense: &rounding Quantize(4)}
      noise: {defense: &noise 'Attack(Gaussian(0.25, relative=True), target="both", schedule=Once(0))'}
      dropout: {defense: &dropout DropoutMask(0.1)}
  against 4 bits: {options: {against: *rounding}, arms: {4 bits: {defense: *rounding}}}
  against noise: {options: {against: *noise}, arms: {noise: {defense: *noise}}}
  against dropout: {options: {against: *dropout}, arms: {dropout: {defense: *dropout}}}
