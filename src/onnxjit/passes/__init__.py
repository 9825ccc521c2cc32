"""Rewrites that hold on any device. `optimise` applies them; each family of rules has a module."""
