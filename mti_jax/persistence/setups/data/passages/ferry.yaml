text: >-
  The Larkhaven ferry leaves the north pier at seven every morning and reaches Gull Island forty minutes later.
  Bicycles travel free, but dogs need a ticket. In winter the last boat returns at four, so walkers should
  keep an eye on the time.
question: When does the ferry leave, and where does it go?
answer: The ferry leaves the north pier at seven every morning and goes to Gull Island.
follow_ups:
  - {question: "Remind me: which island does the ferry go to?", keyword: Gull}
  - {question: "Remind me: which pier does the ferry leave from?", keyword: north}
  - {question: "How many minutes does the ferry's crossing take?", keyword: forty}
  - {question: "Which animals need a ticket on the ferry?", keyword: dogs}
