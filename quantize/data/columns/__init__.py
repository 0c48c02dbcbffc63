"""Finds the columns that hold a row's text, and puts them together as a document or a conversation."""
