text: >-
  A honeybee that finds good flowers flies home and dances on the comb. The angle of her dance shows the direction
  of the flowers from the sun, and its length shows how far away they are. Other workers follow her in the dark,
  and then set out to find the place.
question: How does a honeybee tell others where flowers are?
answer: She dances on the comb. The angle shows the direction, and the length shows the distance.
follow_ups:
  - {question: "Remind me: what does the bee dance on?", keyword: comb}
  - {question: "Remind me: what does the angle of the bee's dance show?", keyword: direction}
  - {question: "What do the bees measure the flowers' direction from?", keyword: sun}
  - {question: "Is it light or dark where the workers follow the dancing bee?", keyword: dark}
