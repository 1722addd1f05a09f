"""The operators whose operands autocast casts, among those that a norm or its neighbours may call."""

# These get 16-bit copies of their float32 operands.
NARROWED = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"}
NARROWED |= {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}

# On a GPU, these get float32 copies of their 16-bit operands. For `rms_norm` that depends on torch's version.
WIDENED = {"pow", "square", "rsqrt", "reciprocal", "sum", "norm", "linalg_norm", "linalg_vector_norm", "normalize"}
WIDENED |= {"rms_norm", "layer_norm", "group_norm"}
