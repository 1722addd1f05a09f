"""Running a block from a graph, with exactly the meaning that its own forward has. Whatever is in doubt is refused.

`block` decides each call's route. `inventory` and `arguments` watch what Dynamo's guards do not, `caches` lets layers
with a KV cache share a graph, `tracing` makes a graph through `dynamo`, and `graphs` keeps their number small. `hooks`,
`untraced` and `own_checkpoints` are for the three things that Dynamo alone would not get past.
"""
