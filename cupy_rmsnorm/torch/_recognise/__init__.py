"""Whether a module is a norm, found out by watching its forward run on probes. It needs no Dynamo.

`recognition` is the way in. `observe` runs the forward, `probe` compares it with each candidate `arithmetic`, and
`reads` tests later that the module would still compute the same.
"""
