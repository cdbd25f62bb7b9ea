"""One HTML page that shows how runs are going."""
