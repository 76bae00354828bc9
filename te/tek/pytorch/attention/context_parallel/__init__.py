"""Context parallelism: attention over sequences that are divided among ranks. docs/context-parallel.md is the manual.

`context` holds the groups, `dealing` says which tokens a rank has, and `call` takes a call apart. `exchange` trades
tokens for heads. `pairs` plans the attention of one chunk's queries to another's keys, which `ring` runs and merges.
"""

from tek.pytorch.attention.context_parallel.dealing import thd_get_partitioned_indices

__all__ = ["thd_get_partitioned_indices"]
