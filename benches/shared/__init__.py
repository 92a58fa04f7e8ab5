"""The scenarios of benches/nodes.py: nodes that share a database."""
