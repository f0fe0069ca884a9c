"""The optimizer loop that all solvers share."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from jaxtyping import Array, Float, PyTree

from mti_models.ops.control_flow import run_while

Losses = Float[Array, "batch"]
Parameters: TypeAlias = PyTree[Float[Array, "batch ..."]]


class SolverState(Protocol):
    @property
    def parameters(self) -> Parameters:
        """The parameters to evaluate next."""

    @property
    def iteration(self) -> Any:
        """The number of completed evaluations. Iteration 0 evaluates the initial parameters."""

    @property
    def is_running(self) -> Any:
        """A scalar that is true if `parameters` should be evaluated."""


State = TypeVar("State", bound=SolverState)


def minimize(
    compute_loss_gradient: Callable[[Parameters, Any], tuple[Losses, Parameters]],
    update: Callable[[State, Losses, Parameters], State],
    state: State,
    callback: Callable[[State], None] | None = None,
) -> State:
    """Evaluate and update `state` until its solver stops. It is a Python loop unless the state is traced.

    Args:
        compute_loss_gradient: Maps the parameters and the iteration to each row's loss and gradient.
        update: Maps the state, the losses and the gradient to the next state.
        state: A solver's initial state, or one restored from a checkpoint.
        callback: Receives each new state, for progress, validation or checkpoints.
    """

    def iterate(state: State) -> State:
        state = update(state, *compute_loss_gradient(state.parameters, state.iteration))
        if callback is not None:
            callback(state)
        return state

    return run_while(lambda state: state.is_running, iterate, state)
