"""The programs of a pass: laying it out, running the model, and reading its logits."""
