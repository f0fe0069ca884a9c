title: "MTI Table 7: three defenses"
description: >-
  With --paper, each defense meets the attack that the paper gives it, on MRPC. Small models are at chance there, so
  SmolLM2-360M runs on SST-2, against an attack that does harm. A label is one step, so the study on WikiText shows
  what the defenses do over many.
task: mrpc
layers: [12]
seeds: 3
arms:
  Zeroing: {attack: Zeroing(0.01), published: "60.0%, as clean; Gemma 0.0%"}
  Zeroing and cache reset: {attack: Zeroing(0.01), defense: CacheReset(16), published: the same}
  Gaussian: {attack: Gaussian(0.15)}
  Gaussian and dropout: {attack: Gaussian(0.15), defense: DropoutMask(0.1), published: the same}
  Rotation: {attack: Rotation(45), seeds: 1}
  Rotation and smoothing: {attack: Rotation(45), defense: AttentionSmoothing(0.5), seeds: 1, published: the same}
studies:
  gpt2-medium:
    model: openai-community/gpt2-medium
    skip: true
    paper: {skip: false}
  llama:
    model: meta-llama/Llama-2-7b-hf
    skip: true
    paper: {skip: false}
  gemma:
    model: google/gemma-7b
    skip: true
    paper: {skip: false}
  smollm2:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    task: sst2
    limit: 128
    seeds: 1
    attack: Attack(Gaussian(10), target="both")
    arms:
      Gaussian: {}
      Gaussian and cache reset: {defense: CacheReset(16)}
      Gaussian and dropout: {defense: DropoutMask(0.1)}
      Gaussian and smoothing: {defense: AttentionSmoothing(0.5)}
      Gaussian and checksum: {defense: Checksum()}
      Only cache reset: {attack: [], defense: CacheReset(16)}
      Only dropout: {attack: [], defense: DropoutMask(0.1)}
      Only smoothing: {attack: [], defense: AttentionSmoothing(0.5)}
      Only checksum: {attack: [], defense: Checksum()}
    paper: {skip: true}
  stronger, on wikitext:
    model: openai-community/gpt2-medium
    task: wikitext
    options: {window: 64}
    limit: 8
    seeds: 1
    arms:
      Gaussian: {attack: Gaussian(1)}
      Gaussian and cache reset: {attack: Gaussian(1), defense: CacheReset(16)}
      Gaussian and dropout: {attack: Gaussian(1), defense: DropoutMask(0.1)}
      Gaussian and smoothing: {attack: Gaussian(1), defense: AttentionSmoothing(0.5)}
      Only cache reset: {defense: CacheReset(16)}
      Only dropout: {defense: DropoutMask(0.1)}
      Only smoothing: {defense: AttentionSmoothing(0.5)}
paper: {dtype: float16, batch_size: 16, limit: null}
