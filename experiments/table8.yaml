title: "MTI Table 8: what an attack costs in time"
description: >-
  One example at a time. A decoder reads a window and generates 8 tokens; the encoder makes one pass.
  RoBERTa-base has no trained head, which timing doesn't need.
timed: true
task: wikitext
limit: 40
studies:
  gpt2-medium:
    model: openai-community/gpt2-medium
    options: {window: 64}
    attack: Attack(Gaussian(0.5), layers=[6])
    published: 19.0 to 19.3 ms
    paper: {options: {window: 512}}
  llama:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    options: {window: 64}
    attack: Attack(Zeroing(1), layers=[12])
    published: 39.5 to 37.7 ms
    paper: {model: meta-llama/Llama-2-7b-hf, options: {window: 512}}
  gemma:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    options: {window: 64}
    attack: Attack(Rotation(45), layers=[12])
    published: 36.1 to 35.7 ms
    paper: {model: google/gemma-7b, options: {window: 512}}
  roberta:
    model: FacebookAI/roberta-base
    task: sst2
    limit: 100
    attack: Attack(Gaussian(0.5), layers=[6])
    published: 8.4 to 8.7 ms
  defenses:
    model: openai-community/gpt2-medium
    task: synthetic
    note: These are the overheads of Table 7.
    layers: [12]
    limit: 12
    arms:
      Cache reset: {attack: Zeroing(0.01), defense: CacheReset(16), published: 1.00x}
      Dropout: {attack: Gaussian(0.15), defense: DropoutMask(0.1), published: 1.01x}
      Smoothing: {attack: Rotation(45), defense: AttentionSmoothing(0.5), published: 1.08x}
paper: {dtype: float16, limit: 100}
