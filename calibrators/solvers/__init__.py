"""The calibrators: each chooses the scales and codes of one matrix, in any format that it supports."""
