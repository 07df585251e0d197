"""`/v1/responses`: a chat in another shape. Nothing is stored."""
