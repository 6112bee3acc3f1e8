"""The utility model, which predicts ad clicks: its inputs, learners and training."""
