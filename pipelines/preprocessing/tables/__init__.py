"""Computes the tables of joins and aggregates, and fills their columns in the staged rows."""
