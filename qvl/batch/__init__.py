"""`qvl batch`: many files to one file of results, in a run that can be stopped at any moment and resumed."""
