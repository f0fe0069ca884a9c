"""Constrained gradient minimization of a batch of independent problems, one for each row of the parameters.

`loop.minimize` alternates a loss with the `update` of a solver: `ProjectedGradient` or `APGD`. A solver holds
a constraint from `constraints`. A loss selects its minibatch or random sample by the iteration's index, so a
solver's state is all that a checkpoint needs.
"""
