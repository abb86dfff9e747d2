"""A model as a graph of operators: recording it from the stock class, fusing it and running it."""
