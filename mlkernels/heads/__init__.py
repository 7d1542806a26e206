"""One module or package for each paper, with its checkpoint mapping beside it."""
