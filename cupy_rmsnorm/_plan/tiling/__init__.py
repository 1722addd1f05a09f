"""Which tile suits a width on a GPU. No tile changes the bits of y or dx, so these rules are about speed alone.

Each search lists candidates, fits them to the GPU, takes the one of the best rank, and adds hints for the caches.
Figures are microseconds for bfloat16 on an H100, unless they say otherwise.
"""
