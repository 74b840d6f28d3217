"""The section on the trainer's speed, and its measurements that need a fresh process."""
