"""Files that an export carries for transformers. They run without Earful, which never imports them."""
