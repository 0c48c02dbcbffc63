"""`recipe=like:FILE_OR_ID`: a published assignment, on another model."""
