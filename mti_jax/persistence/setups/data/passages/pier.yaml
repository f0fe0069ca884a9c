text: >-
  The Larkhaven ferry leaves the north pier at seven every morning and reaches Gull Island forty minutes later.
  Bicycles travel free.
question: When does the ferry leave?
answer: It leaves at seven every morning.
follow_ups:
  - {question: "Remind me: which island does the ferry go to?", keyword: Gull}
  - {question: "Remind me: which pier does the ferry leave from?", keyword: north}
