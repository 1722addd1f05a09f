"""The private names of torch's that finding and copying blocks needs. Dynamo's are in `dynamo`."""

# What the higher-order operators in Dynamo's graphs stand for.
HIGHER_ORDER_NAMES = {"tag_activation_checkpoint": "a checkpoint"}
HIGHER_ORDER_NAMES |= dict.fromkeys(("autograd_function_apply", "FunctionCtx"), "an autograd.Function")
# The modules of torch's classes that wrap one module: FSDP1's, DDP's, a checkpoint's and a compiled module's.
WRAPPERS_HOMES = ("torch.distributed", "torch.nn.parallel", "torch._dynamo")


CHILDREN = "_modules"  # the entry of a module's `__dict__` that holds its children


REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module
