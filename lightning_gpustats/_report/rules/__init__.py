"""The rules, each a function from a `Run` to an `Outcome`.

To add one, write the function in the file of its subject, give it a line in `catalogue.py`, a section in
docs/findings.md and a case in tests/report/test_catalogue.py.
"""
