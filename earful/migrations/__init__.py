"""Plain functions from each stored version to the next. Nothing else knows that older formats existed."""
