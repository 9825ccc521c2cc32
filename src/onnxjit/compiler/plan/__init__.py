"""From scheduled steps to a plan: the arena, the binder, control flow, and the code that runs them."""
