"""The parts of train_auto.py, which is ours."""
