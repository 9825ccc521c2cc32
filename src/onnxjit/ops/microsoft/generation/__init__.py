"""Operators that generate a whole sequence, by running a decoder subgraph for each token."""
