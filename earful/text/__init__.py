"""Reading text files, the text rule, vocabularies and scoring."""
