title: "MTI: summarization"
description: The paper names CNN/DailyMail and ROUGE-L, but gives no result. BART is added as a model that can summarize.
task: cnn_dailymail
options: {max_tokens: 512, max_new_tokens: 60}
attack: Gaussian(0.1)
over: {sigma: [0.1, 1]}
arms:
  One layer: {}
  Every layer, once:
    attack: Attack(Gaussian(3), schedule=Once(0))
    layers: null
    over: {}
studies:
  bart:
    model: facebook/bart-large-cnn
    layers: [6]
    limit: 32
    arms:
      Own keys: {}
      Source's keys: {attack: 'Attack(Gaussian(0.1), cache="cross")'}
      Source's keys in every layer, once:
        attack: Attack(Gaussian(10), cache="cross", schedule=Once(0))
        layers: null
        over: {}
    paper: {options: {max_tokens: 1024}}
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
