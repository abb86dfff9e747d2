"""The model as callers see it: frames in, results out."""
