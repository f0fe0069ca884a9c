title: "MTI section 8.1: layer sensitivity"
description: >-
  The paper gives no strength, and its layer 6 doesn't exist if layers count from 0. All six run here.
  KL is over the two labels.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: sst2
limit: 400
seeds: 3
attack: Gaussian(0.1)
over: {sigma: [0.1, 1], layer: [0, 1, 2, 3, 4, 5]}
published: KL 0.0367 at layer 1, and 0.0447 at layer 3
paper: {dtype: float16, batch_size: 16, limit: null}
