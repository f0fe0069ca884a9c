text: >-
  Dear all, the kitchen on the third floor will be closed on Thursday while the plumbers replace its sink.
  Please take your food out of the fridge by Wednesday evening. Tea and coffee will be served in the
  Maple Room, and Priya can answer any questions.
question: What is happening to the kitchen, and what must I do?
answer: The kitchen is closed on Thursday for a new sink. Take your food out of the fridge by Wednesday evening.
follow_ups:
  - {question: "Remind me: on which day is the kitchen closed?", keyword: Thursday}
  - {question: "Remind me: what are the plumbers replacing?", keyword: sink}
  - {question: "In which room will tea and coffee be served?", keyword: Maple}
  - {question: "Who can answer questions about the kitchen?", keyword: Priya}
