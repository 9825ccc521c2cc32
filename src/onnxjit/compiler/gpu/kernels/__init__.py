"""The jobs that a GPU runs, and their code."""
