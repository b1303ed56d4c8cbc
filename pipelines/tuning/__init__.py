"""`ffm tune`: settings, crosses and ensembles, each kept only for a significant gain."""
