"""The KV cache as an immutable pytree, and the description of the tokens that are fed to it."""
