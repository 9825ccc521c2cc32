"""Graphs, element types, symbolic dims, and specialising a graph to its inputs."""
