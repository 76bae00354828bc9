"""Run a function on several real processes, which outlive it.

A `pool.Pool` posts tasks in a `torch.distributed` store. On each node an `agent` forks the ranks, and forks them again
whenever the size of their world changes or one has failed. Each `rank` takes tasks and posts its results.
"""
