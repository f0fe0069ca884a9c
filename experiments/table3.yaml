title: "MTI Table 3: shifts in the next token's distribution"
description: The table gives no strengths, so each row runs over the grid of section 6.2, and one stronger value.
options: {window: 128}
limit: 32
seeds: 3
studies:
  gpt2 on wikitext:
    model: openai-community/gpt2
    task: wikitext
    attack: Attack(Gaussian(0.1), layers=[6])
    over: {sigma: [0.01, 0.05, 0.1, 0.2, 1]}
    published: KL 0.01, top-1 down 6.7%, perplexity up 5.8%
  gpt2-medium on imdb:
    model: openai-community/gpt2-medium
    task: imdb
    attack: Attack(Rotation(45), layers=[6])
    over: {degrees: [15, 30, 45, 90]}
    seeds: 1
    published: KL 0.57, top-1 down 16.7%, perplexity up 130.6%
  llama on ptb:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    task: ptb
    attack: Attack(Zeroing(0.01), layers=[12])
    over: {rate: [0.005, 0.01, 0.05, 1]}
    published: KL 0.20, top-1 unchanged, perplexity down 43.1%
    paper: {model: meta-llama/Llama-2-7b-hf}
paper: {dtype: float16, batch_size: 16, options: {window: 512}, limit: null}
