"""Scoring large tables: files, Spark and Ray Data."""
