"""The parameters of Transformer Engine's norms, blocks, contexts and recipes."""

_CHANGES_NOTHING = "is accepted, and changes nothing."
_ALWAYS_ON = "changes nothing, since backward always runs its collectives beside its GEMMs."
_ONLY_THE_DEFAULT = "must keep its default, since no other value is implemented."

BLOCKS = {
    "hidden_size": "the size of the last axis of the input and of the output.",
    "ffn_hidden_size": "the size of the activation's output. A gated activation's fc1 has twice as many outputs.",
    "in_features": "the size of the input's last axis.",
    "out_features": "the size of the output's last axis, over all ranks.",
    "eps": "is added to the norm's mean square, or to its variance.",
    "normalization_eps": "overrides eps.",
    "normalization": '"LayerNorm" or "RMSNorm".',
    "zero_centered_gamma": "starts the norm's weight at 0, and adds 1 to it.",
    "bias": "whether the linear layers have biases.",
    "return_bias": "returns the last bias after the output, and does not add it.",
    "return_layernorm_output": "also returns the norm's output, last. It has the input's shape.",
    "return_layernorm_output_gathered": "with sequence_parallel, returns that output for every rank's tokens.",
    "activation": "gelu (in its tanh form), qgelu, relu, srelu or silu. Or geglu, qgeglu, reglu, sreglu, swiglu, glu "
    "or clamped_swiglu, which give act(first half) · second half.",
    "activation_params": "limit, alpha and glu_linear_offset for clamped_swiglu, as a dict or in that order.",
    "init_method": "fills the first linear layer's weight in place. By default it is normal(0, 0.023).",
    "output_layer_init_method": "does the same for fc2's weight.",
    "get_rng_state_tracker": "returns Megatron's tracker, inside whose fork the weights are drawn.",
    "rng_tracker_name": "is passed to that fork.",
    "params_dtype": "the parameters' dtype. By default it is torch's default dtype.",
    "device": "where the parameters are made.",
    "name": "is kept as an attribute.",
    "parameters_split": "names, or sizes by name, for pieces of the weight and the bias, such as query_weight.",
    "checkpoint": "saves only the input, and runs fc1 again in backward.",
    "fuse_wgrad_accumulation": "adds each weight's gradient into its main_grad.",
    "delay_wgrad_compute": "leaves the linear layers' gradients until backward_dw() is called.",
    "set_parallel_mode": "splits fc1 by columns and fc2 by rows over tp_group.",
    "parallel_mode": '"column" splits the output features over tp_group.',
    "tp_group": "the process group for tensor parallelism.",
    "tp_size": "that group's size, if set_tensor_parallel_group gives the group later.",
    "sequence_parallel": "also splits the input, and an MLP's output, over tp_group along their first axis.",
    "ub_overlap_ag": "with sequence_parallel, overlaps the gathers with the GEMMs.",
    "ub_overlap_rs": "with sequence_parallel, overlaps the reduction of fc2's output with its GEMM.",
    "ub_overlap_rs_dgrad": "with sequence_parallel, overlaps the reduction of the input's gradient with its GEMM.",
    "symmetric_ar_type": '"one_shot" or "two_shot" runs fc2\'s all-reduce on symmetric memory, where there is one.',
    "fp8_output": "with MXFP8 and sequence_parallel, sends fc2's partial sums in MXFP8.",
    "fsdp_group": "a process group whose ranks all have the same input. Each keeps a part of the saved activations.",
    "inp": "a tensor of the shape (..., width), in the weights' dtype unless autocast is on.",
    "is_first_microbatch": "True keeps the quantised weights, and False reuses them.",
    **dict.fromkeys(("ub_bulk_dgrad", "ub_bulk_wgrad"), _ALWAYS_ON),
    **dict.fromkeys(("seq_length", "micro_batch_size", "ub_name", "fp8_grad"), _CHANGES_NOTHING),
}

NORMS = BLOCKS | {
    "normalized_shape": "the input's last sizes, which are reduced: an int or a sequence.",
    "hidden_size": "the older name of normalized_shape.",
    "sequence_parallel": "marks the parameters, so that Megatron sums their gradients over the ranks.",
    "device": "where the parameters are made. By default that is the GPU.",
    "dtype": BLOCKS["params_dtype"],
    "params_dtype": "the older name of dtype.",
    "sm_margin": _CHANGES_NOTHING,
}

_RECIPE = "says how the scales are chosen. By default it is Float8CurrentScaling()."
_GROUP = "the ranks over which delayed scaling takes the largest magnitudes. By default it is all of them."
CONTEXTS = {
    "enabled": "whether FP8 is on inside this context.",
    "calibrating": "without enabled, keeps the GEMMs' precision, while delayed scaling notes the operands' magnitudes.",
    "recipe": _RECIPE,
    "fp8_recipe": _RECIPE,
    "amax_reduction_group": _GROUP,
    "fp8_group": _GROUP,
    "_graph": _CHANGES_NOTHING,
}
MODEL_INIT = {
    "enabled": "whether the weights are kept in FP8.",
    "recipe": "is checked, and changes nothing: the weights are e4m3, with one scale each.",
    "preserve_high_precision_init_val": "keeps each weight's first values, unquantised, on the host. Its "
    "get_high_precision_init_val() gives them until its clear_high_precision_init_val() is called.",
}

RECIPES = {
    "fp8_format": "Format.E4M3, or Format.HYBRID for gradients in e5m2.",
    "use_power_2_scales": "rounds each scale to a power of two.",
    "use_f32_scales": "lets a scale be any float32, and not only a power of two.",
    "fp8_gemm_fprop": "the MMParams of the forward GEMMs.",
    "fp8_gemm_dgrad": "the MMParams of the GEMMs for the inputs' gradients.",
    "fp8_gemm_wgrad": "the MMParams of the GEMMs for the weights' gradients.",
    "use_split_accumulator": "adds a GEMM's partial sums in full float32, which is slower and more accurate.",
    "margin": "how many powers of two the scaled values stay short of the format's range.",
    "amax_history_len": "for how many steps the largest magnitudes are kept.",
    "amax_compute_algo": '"max", "most_recent", or a function that takes the history and returns the magnitudes.',
    "scaling_factor_compute_algo": "a function of (amax, scale, the format's largest value, recipe) for new scales.",
    "reduce_amax": "takes the largest magnitudes over the ranks of autocast's group.",
    **dict.fromkeys(("fp8_dpa", "fp8_mha"), "concerns attention, and changes nothing here."),
    **dict.fromkeys(("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"), _ONLY_THE_DEFAULT),
    **dict.fromkeys(("backward_override", "enable_2d_quantization"), _ONLY_THE_DEFAULT),
}

MEGATRON = BLOCKS | {
    "config": "Megatron's TransformerConfig.",
    "hidden_size": "the size of the input's last axis.",
    "input_size": BLOCKS["in_features"],
    "output_size": BLOCKS["out_features"],
    "init_method": "fills the weight in place.",
    "bias": "whether the linear layer has a bias.",
    "skip_bias_add": "returns the bias beside the output, and does not add it.",
    "tp_comm_buffer_name": 'such as "qkv" or "fc1". The config may turn the overlaps off under that name.',
    "stride": "how many interleaved pieces of the weight each rank has, such as 2 for a gated MLP.",
    "pg_collection": "Megatron's process groups. Their tp is used if no tp_group is given.",
    **dict.fromkeys(("gather_output", "is_expert", "skip_weight_param_allocation"), _ONLY_THE_DEFAULT),
}
