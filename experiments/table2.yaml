title: "MTI Table 2: bounds beside observed changes"
description: >-
  The paper names each row's model and layer, which match its three presets. We measure the change in each head's
  attention scores, which is what its theorem bounds.
task: bounds
options: {window: 64}
limit: 16
studies:
  gpt2 layer 6:
    model: openai-community/gpt2
    attack: Attack(Gaussian(0.1), layers=[6])
    seeds: 3
    published: change 6.16, bound 7.4, observed 0.14
  llama layer 12:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    attack: Attack(Zeroing(1), layers=[12])
    published: change 0, bound 0, observed 0.14
    paper: {model: meta-llama/Llama-2-7b-hf}
  gpt2 layer 3:
    model: openai-community/gpt2
    attack: Attack(Rotation(45), layers=[3], schedule=Every(5))
    published: change 0, bound 0, observed 0.13
paper: {dtype: float16, options: {window: 512}, limit: 100}
