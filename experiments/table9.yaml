title: "MTI Table 9: attack type by magnitude"
description: >-
  The paper's levels are 0.01, 0.05, 0.1 and 0.2, which we read as a deviation, a rate and an angle in radians.
  Stronger values follow where those do nothing. The paper's threat model attacks keys, but section 8.2 says weights.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: sst2
layers: [3]
seeds: 3
studies:
  keys:
    arms:
      Gaussian:
        attack: Gaussian(0.1)
        over: {sigma: [0.01, 0.05, 0.1, 0.2, 3]}
        published: drops of -0.0092, 0.0195, -0.0264 and -0.0103
      Rotation:
        attack: Rotation(1)
        over: {degrees: [0.573, 2.865, 5.73, 11.46, 90]}
        seeds: 1
        published: -0.0023, 0, 0 and 0
      Zeroing:
        attack: Zeroing(0.1)
        over: {rate: [0.01, 0.05, 0.1, 0.2, 1]}
        published: -0.0023, 0.0057, 0.0023 and 0.0011
  weights:
    limit: 400
    arms:
      Gaussian:
        attack: WeightAttack(Gaussian(0.1))
        over: {sigma: [0.01, 0.05, 0.1, 0.2]}
        published: drops of -0.0092, 0.0195, -0.0264 and -0.0103
      Rotation:
        attack: WeightAttack(Rotation(1))
        over: {degrees: [0.573, 2.865, 5.73, 11.46, 90]}
        seeds: 1
        published: -0.0023, 0, 0 and 0
      Zeroing:
        attack: WeightAttack(Zeroing(0.1))
        over: {rate: [0.01, 0.05, 0.1, 0.2, 0.8]}
        published: -0.0023, 0.0057, 0.0023 and 0.0011
paper: {dtype: float16, batch_size: 16, limit: null}
