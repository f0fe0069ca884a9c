title: "MTI Table 1: three preset attacks"
description: The paper lists these presets without results. Each also runs at a strength that it doesn't list.
model: openai-community/gpt2-medium
seeds: 3
arms:
  Gaussian:
    attack: Attack(Gaussian(0.1), layers=[6])
    over: {sigma: [0.1, 1]}
    published: mild, at sigma 0.1
  Zeroing:
    attack: Attack(Zeroing(1), layers=[12], target="both")
    seeds: 1
    published: extreme
  Zeroing of every layer:
    attack: Attack(Zeroing(1), target="both")
    seeds: 1
  Rotation:
    attack: Attack(Rotation(45), layers=[3], schedule=Every(5))
    over: {degrees: [45, 90]}
    seeds: 1
    published: structured, at 45 degrees
studies:
  synthetic:
    task: synthetic
  wikitext:
    task: wikitext
    options: {window: 128}
    limit: 16
    paper: {options: {window: 512}}
paper: {dtype: float16, batch_size: 16, limit: null}
