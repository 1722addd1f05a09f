"""The pass over a graph that Dynamo has captured. It matches by what nodes do, and names no model.

`operations`, `values` and `memory` describe the graph. `rules` has the table of fusions, and `driver` runs it.
"""
