"""Programs as text, JSON and Graphviz."""
