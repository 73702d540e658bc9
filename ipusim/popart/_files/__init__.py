"""Models as PopART reads and writes them."""
