"""What the tuned recipe chooses from the data, the device and the time limit. The classic recipes never come here."""
