"""Train a small network to repair noisy keys, through the decode loop; save it; test it on held-out text.

    python examples/train_repair.py distilbert/distilgpt2 texts.txt --out repair

The file has a text on each line. The last fifth of the texts is held out.
"""

from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import typer
from jaxtyping import Array, Int

import mti_jax as mti

HIDDEN_SIZE, TOKEN_COUNT, BATCH_SIZE = 64, 32, 8


class Repair(mti.Intervention):
    """Read each stored key plus a correction, from a network with one hidden layer for each head."""

    weights: dict[str, Array]  # any pytree of arrays in a field can be trained

    local = True

    def read(self, state: None, read: Any, site: Any) -> tuple[None, Any]:
        # The fed token's key is clean, and masked slots may hold non-finite values.
        stored_mask = read.mask[:, 0] & (jnp.arange(read.mask.shape[-1])[None] < site.feed.ordinals)
        keys = jnp.where(stored_mask[:, None, :, None], read.keys, 0)
        hidden = jnp.tanh(jnp.einsum("bhsd,hdw->bhsw", keys, self.weights["in"]) + self.weights["bias"])
        correction = jnp.einsum("bhsw,hwd->bhsd", hidden, self.weights["out"])
        return state, read._replace(keys=read.keys + jnp.where(stored_mask[:, None, :, None], correction, 0))


def init_weights(lm: mti.LanguageModel, layer: int) -> dict[str, Array]:
    """Return initial weights. The output projection is zero, so the initial correction is zero."""
    heads, dim = lm.config.layers[layer].kv_heads, lm.config.layers[layer].head_dim
    return {
        "in": 0.3 * jax.random.normal(jax.random.key(0), (heads, dim, HIDDEN_SIZE)) / dim**0.5,
        "bias": jnp.zeros((1, heads, 1, HIDDEN_SIZE)),
        "out": jnp.zeros((heads, HIDDEN_SIZE, dim)),
    }


def build_noise_attack(sigma: Any, layer: int) -> mti.Attack:
    return mti.Attack(mti.Gaussian(sigma), layers=[layer], mode="once")


def train_weights(
    lm: mti.LanguageModel, rows: Int[np.ndarray, "texts tokens"], layer: int, sigma: float, update_count: int
) -> dict[str, Array]:
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, update_count))

    @jax.jit
    def update_weights(
        lm: mti.LanguageModel, weights: dict, state: Any, tokens: Array, sigma: float, seed: int
    ) -> Any:
        def compute_loss(weights: dict) -> Array:
            defense = Repair(weights, layers=[layer])
            return mti.score_tokens(
                lm, tokens, build_noise_attack(sigma, layer), defense=defense, seed=seed
            ).kl.mean()

        weight_updates, state = optimizer.update(jax.grad(compute_loss)(weights), state)
        return optax.apply_updates(weights, weight_updates), state

    weights, rng = init_weights(lm, layer), np.random.default_rng(0)
    state = optimizer.init(weights)
    for update_index in range(update_count):
        # Every fourth batch is clean, so that it learns not to change clean keys.
        strength = sigma if update_index % 4 else 0.0
        weights, state = update_weights(
            lm, weights, state, rng.choice(rows, BATCH_SIZE), strength, update_index
        )
    return weights


def train_and_evaluate(
    lm: mti.LanguageModel, texts: list[str], out: Path, layer: int, sigma: float, update_count: int
) -> pd.DataFrame:
    rows = np.array([ids[:TOKEN_COUNT] for ids in lm.tokenizer(texts).input_ids if len(ids) >= TOKEN_COUNT])
    if len(rows) < 5:
        raise mti.MTIError(f"only {len(rows)} texts have {TOKEN_COUNT} tokens; give at least 5")
    training, held_out = np.split(rows, [len(rows) - len(rows) // 5])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(out.absolute(), train_weights(lm, training, layer, sigma, update_count))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(out.absolute(), init_weights(lm, layer))
    return mti.grid(
        lm, held_out, build_noise_attack(sigma, layer), Repair(restored, layers=[layer]), timings=0
    )


def main(
    model: str,
    file: Annotated[typer.FileText, typer.Argument(encoding="utf-8-sig")],
    out: Annotated[Path, typer.Option(help="A new directory for the checkpoint.")],
    layer: int = 3,
    sigma: float = 3.0,
    updates: int = 200,
) -> None:
    if out.exists():
        raise typer.BadParameter(f"--out {out} exists; pass a path that doesn't")
    texts = [line.rstrip() for line in file if line.strip()]
    print(train_and_evaluate(mti.load(model), texts, out, layer, sigma, updates)[["kl", "kl_low", "kl_high"]])


if __name__ == "__main__":
    typer.run(main)
