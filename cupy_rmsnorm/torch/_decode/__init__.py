"""With cuda_graphs=True: each decoding step of transformers' `generate` is one CUDA graph.

A recording lives for one call of `generate`. `loops` takes over the model's forward for that long, and `decoder`
decides each step's route. `recording` runs a step at fixed addresses, on the cache from `room` and the buffers from
`arguments`, and `recorder` captures it. A replay runs no Python, so `eligibility`, `step` and `snapshot` check that
this skips nothing. Fused blocks call `attention`.
"""
