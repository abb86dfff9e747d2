"""The source of every figure in the docs. Each target is a ratio within one run."""
