title: "MTI section 8.3: injection frequency"
description: >-
  The paper gives no strength, so its usual 0.1 runs beside one that does damage.
  GPT-2 Medium is at chance, so SmolLM2-360M replaces it unless --paper is given.
task: sst2
studies:
  distilbert:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    note: An encoder has one step, so the schedule counts examples.
    layers: [3]
    limit: 400
    arms:
      Keys:
        attack: Attack(Gaussian(0.1), clock="examples")
        over: {n: [1, 5, 10]}
        published: drops of 0.385, 0.06 and 0.035
      Keys and values, sigma 10:
        attack: Attack(Gaussian(10), target="both", clock="examples")
        over: {n: [1, 5, 10]}
  gpt2-medium:
    model: openai-community/gpt2-medium
    note: The clock starts at the prompt's first token, since a label alone is one step.
    layers: [6]
    skip: true
    paper: {skip: false}
    arms:
      Keys:
        attack: Attack(Gaussian(0.1), during_prompt=True)
        over: {n: [1, 5, 10]}
        published: negligible
      Keys and values, sigma 1:
        attack: Attack(Gaussian(1), target="both", during_prompt=True)
        over: {n: [1, 5, 10]}
  smollm2:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    note: The clock starts at the prompt's first token, and every layer is attacked.
    limit: 96
    arms:
      Sigma 0.2:
        attack: Attack(Gaussian(0.2), target="both", during_prompt=True)
        over: {n: [1, 5, 10]}
      Sigma 0.5:
        attack: Attack(Gaussian(0.5), target="both", during_prompt=True)
        over: {n: [1, 5, 10]}
    paper: {skip: true}
paper: {dtype: float16, batch_size: 16, limit: null, seeds: 3}
