"""Reading text files, the text rule, vocabularies and edit distances."""
