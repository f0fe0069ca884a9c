title: "MTI Table 10: layer by magnitude"
description: >-
  The table gives no values for low, medium and high. Those of section 8.2 come first, then stronger ones.
  GPT-2 Medium is at chance, so SmolLM2-360M replaces it unless --paper is given.
task: sst2
limit: 200
studies:
  distilbert:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    arms:
      Keys:
        attack: Gaussian(0.1)
        over: {layer: [1, 3], sigma: [0.01, 0.05, 0.1, 5]}
        published: "layer 1: drops of 0.33, 0.385 and 0.385; layer 3: 0.225, 0.40 and 0.395"
      Keys and values:
        attack: Attack(Gaussian(0.1), target="both")
        over: {layer: [1, 3], sigma: [10]}
  gpt2-medium:
    model: openai-community/gpt2-medium
    skip: true
    paper: {skip: false}
    arms:
      Keys:
        attack: Gaussian(0.1)
        over: {layer: [1, 3, 6], sigma: [0.01, 0.05, 0.1, 5]}
        published: 0 throughout, but -0.055 at layer 6 and high
      Keys and values:
        attack: Attack(Gaussian(0.1), target="both")
        over: {layer: [1, 3, 6], sigma: [10]}
  smollm2:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    limit: 128
    arms:
      Keys:
        attack: Gaussian(0.1)
        over: {layer: [1, 3, 6, 12, 18, 24], sigma: [0.01, 0.05, 0.1, 5]}
      Keys and values:
        attack: Attack(Gaussian(0.1), target="both")
        over: {layer: [1, 3, 6, 12, 18, 24], sigma: [10]}
    paper: {skip: true}
paper: {dtype: float16, batch_size: 16, limit: null, seeds: 3}
