"""Models, encoders and devices for the trainer's tests."""
