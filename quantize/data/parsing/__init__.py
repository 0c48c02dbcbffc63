"""Finds the text or the conversation in a row of a dataset or in an API's log."""
