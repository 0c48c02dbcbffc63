"""Who wrote each token of a sample."""

from enum import IntEnum


class Role(IntEnum):
    TEXT = 0  # a document, or a conversation whose turns cannot be told apart once rendered
    SYSTEM = 1
    USER = 2
    ASSISTANT = 3  # all that the model would write itself: reasoning, calls, and the token that ends its turn
    TOOL = 4
    TEMPLATE = 5  # what goes between turns and documents, with tool definitions and a default system prompt
    IMAGE = 6


def run_of(role: Role, length: int) -> bytes:
    """Return the roles of `length` characters or tokens that all have `role`, as one byte each."""
    return bytes([role]) * length
