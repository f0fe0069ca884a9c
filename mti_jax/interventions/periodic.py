"""The base of interventions that act at regular steps."""

import jax
from jaxtyping import Array, Bool

from mti_jax.core.spec import number
from mti_jax.interventions.base import Intervention
from mti_jax.interventions.context import HookContext
from mti_jax.interventions.schedules import matches_period


class Periodic(Intervention):
    """Acts at steps `start`, `start + every`, `start + 2 * every` and so on."""

    every: int = number(low=1)
    start: int = number(default=0)

    @jax.jit
    def is_scheduled(self, site: HookContext) -> Bool[Array, "batch"]:
        return site.active_mask & matches_period(site.step, self.every, self.start)
