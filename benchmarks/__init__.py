"""ckptd and its peers, side by side, as whole processes. docs/performance.md carries the tables."""
