"""The intermediate representations: formulas over tuples, rules, and typed loops."""
