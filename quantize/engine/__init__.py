"""Runs a model a layer at a time and calibrates it. The only package that touches transformers' internals."""
