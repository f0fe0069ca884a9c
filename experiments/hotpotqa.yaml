title: "MTI: HotpotQA"
description: >-
  The paper names exact match and F1, but gives no result. The model reads all ten paragraphs, as far as they fit.
  Flan-T5 is added as a model that can answer.
task: hotpotqa
options: {max_tokens: 1024, max_new_tokens: 12}
attack: Gaussian(0.1)
over: {sigma: [0.1, 1]}
arms:
  One layer: {}
  Every layer, once:
    attack: Attack(Gaussian(3), schedule=Once(0))
    layers: null
    over: {}
studies:
  flan-t5:
    model: google/flan-t5-base
    layers: [6]
    limit: 48
    arms:
      Own keys: {}
      Source's keys: {attack: 'Attack(Gaussian(0.1), cache="cross")'}
      Source's keys in every layer, once:
        attack: Attack(Gaussian(10), cache="cross", schedule=Once(0))
        layers: null
        over: {}
    paper: {dtype: float32, options: {max_tokens: 2048}}
  gpt2-medium:
    model: openai-community/gpt2-medium
    layers: [6]
    skip: true
    paper: {skip: false, options: {max_tokens: 1024}}
  llama:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    layers: [12]
    limit: 32
    paper: {model: meta-llama/Llama-2-7b-hf, options: {max_tokens: 2048}}
  gemma:
    model: google/gemma-7b
    layers: [12]
    skip: true
    paper: {skip: false, options: {max_tokens: 2048}}
paper: {dtype: float16, batch_size: 16, limit: null, seeds: 3}
