"""The workbench: thin functions over `Model` that return tables."""
