"""The forms that a model's weights take, and changes from one to another."""
