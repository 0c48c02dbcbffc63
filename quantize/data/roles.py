"""Whose each token is."""

from enum import IntEnum


class Role(IntEnum):
    TEXT = 0
    """Of a document, or of a conversation whose turns cannot be told apart once rendered."""
    SYSTEM = 1
    USER = 2
    ASSISTANT = 3
    """All that the model would write itself: reasoning, calls, and the token that ends its turn."""
    TOOL = 4
    TEMPLATE = 5
    """What goes between turns and documents, with tool definitions and a default system prompt."""
    IMAGE = 6


def run_of(role: Role, length: int) -> bytes:
    """Roles are kept as a byte for each character or token."""
    return bytes([role]) * length
