"""Holds only `entry`, which stored models import by this path."""
