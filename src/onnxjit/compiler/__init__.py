"""From a graph to a plan. It is imported only when no plan fits, so a warm start never loads it."""
