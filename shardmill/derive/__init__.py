"""Turn the SQL under `derive` and `where` into checked, typed fields. `reading/formulas.py` computes them."""
