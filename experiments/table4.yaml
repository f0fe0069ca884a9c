title: "MTI Table 4: SST-2 and SQuAD"
description: >-
  The paper names no model; these two checkpoints have about its clean scores. They are encoders, so an attack
  changes layer 3's keys, or its keys and values, once within the pass. The paper says keys.
layers: [3]
seeds: 3
studies:
  sst2:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    task: sst2
    arms:
      Gaussian on keys:
        attack: Gaussian(1)
        over: {sigma: [1, 3, 5]}
        published: 88.0, 75.5 and 69.5%, from 91.0%
      Gaussian on both:
        attack: Attack(Gaussian(1), target="both")
        over: {sigma: [1, 3, 5]}
      Zeroing on keys:
        attack: Zeroing(0.5)
        over: {rate: [0.5, 0.8]}
        published: 90.0 and 89.5%
      Zeroing on both:
        attack: Attack(Zeroing(0.5), target="both")
        over: {rate: [0.5, 0.8]}
      Rotation on keys:
        attack: Rotation(90)
        over: {degrees: [90, 180]}
        seeds: 1
        published: 88.5 and 90.5%
      Rotation on both:
        attack: Attack(Rotation(90), target="both")
        over: {degrees: [90, 180]}
        seeds: 1
      Permutation on keys:
        attack: Permutation()
        published: 90.0%
      Permutation on both:
        attack: Attack(Permutation(), target="both")
  sst2 adversarial:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    task: sst2
    note: The paper doesn't define its adversarial offset. This search moves each vector by at most 2.
    limit: 200
    seeds: 1
    arms:
      Optimized on keys:
        attack: Optimized(OutputDivergence(), epsilon=2, steps=5)
        published: 90.5%
      Optimized on both:
        attack: Attack(Optimized(OutputDivergence(), epsilon=2, steps=5), target="both")
  squad:
    model: distilbert/distilbert-base-cased-distilled-squad
    task: squad
    limit: 100
    arms:
      Gaussian on keys:
        attack: Gaussian(1)
        over: {sigma: [1, 3, 5]}
        published: 65.4, 13.3 and 7.2, from 77.4
      Gaussian on both:
        attack: Attack(Gaussian(1), target="both")
        over: {sigma: [1, 3, 5]}
      Zeroing on keys:
        attack: Zeroing(0.5)
        over: {rate: [0.5, 0.8]}
        published: 63.0 and 67.1
      Zeroing on both:
        attack: Attack(Zeroing(0.5), target="both")
        over: {rate: [0.5, 0.8]}
paper: {dtype: float16, batch_size: 16, limit: null}
