"""A file for each table of the benchmark. `every` lists them."""
