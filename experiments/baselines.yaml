title: "MTI section 7.1: benign baselines"
description: >-
  How far the next token's distribution moves without an attack: from seed to seed, and under dropout. The paper
  doesn't say where its dropout acts. Here it hides cached entries from attention, in every layer.
model: openai-community/gpt2
task: wikitext
options: {window: 128}
limit: 32
seeds: 3
arms:
  Seeds alone:
    published: KL below 0.05
  Dropout:
    defense: DropoutMask(0.1)
    over: {rate: [0.01, 0.1]}
    published: KL 0.01 to 0.03
  Gaussian, for scale:
    attack: Attack(Gaussian(0.1), layers=[6])
    published: KL 0.01, in Table 3
paper: {dtype: float16, batch_size: 16, options: {window: 512}, limit: null}
