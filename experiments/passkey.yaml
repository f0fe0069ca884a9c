title: Passkey recall from a lossy cache
description: The prompt is read exactly. The cache is then rounded or thinned, and the key is generated from it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: passkey
options: {lengths: [128, 256, 512], depths: [0, 0.5, 1], keys: 6}
arms:
  Quantize:
    defense: Quantize(8)
    over: {bits: [8, 4, 3, 2]}
  Keep the recent:
    defense: Evict(64)
    over: {budget: [64, 256]}
  Keep the attended:
    defense: Evict(64, "attention")
    over: {budget: [64, 256]}
