title: "MTI Table 5: retrieval-augmented generation"
description: >-
  The paper names the generator and the judge, but no retriever, strength or layer. Its usual noise of 0.1 goes on one
  middle layer. The other arms put stronger noise on every layer, at every step. The checksum guards the
  generator's cache, so it can't help against an attack within the retriever. The corpus holds only the
  questions' supporting paragraphs, so that the clean run usually retrieves both that an answer needs.
model: google/flan-t5-base
task: rag
options:
  retriever: sentence-transformers/all-MiniLM-L6-v2
  judge: facebook/bart-large-mnli
  k: 2
  pool: 40
  distractors: false
  max_new_tokens: 12
limit: 24
arms:
  Before retrieval:
    attack: Attack(Gaussian(0.1), layers=[3], cache="query")
    published: 0.3245 to 0.3216; hallucination down 1%
  After retrieval:
    attack: Attack(Gaussian(0.1), layers=[6], cache="cross", positions=Named("passage"))
    published: 0.3245 to 0.2874; hallucination up 5%
  Decoder only:
    attack: Attack(Gaussian(0.1), layers=[6], positions=Named("generated"))
    published: 0.3245 to 0.3196; hallucination unchanged
  Query:
    attack: Attack(Gaussian(1), cache="query")
    over: {sigma: [10]}
  Passages:
    attack: Attack(Gaussian(1), cache="cross", positions=Named("passage"))
    over: {sigma: [10]}
  Passages, with Checksum:
    attack: Attack(Gaussian(1), cache="cross", positions=Named("passage"))
    defense: Checksum()
    over: {sigma: [10]}
  Generated:
    attack: Attack(Gaussian(1), positions=Named("generated"))
    over: {sigma: [100]}
paper: {options: {pool: null, distractors: true, k: 3}, batch_size: 16, limit: null, seeds: 3}
