"""The program representation: dtypes, nodes, factor rules, domains, layouts and indices."""
