"""What `help()` shows. A parameter that several functions share is described once, in a glossary.

`arrays` has the array functions' glossary, `tensors` the torch adapter's, and `blocks` that of `te`.
"""
